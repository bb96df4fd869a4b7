"""Running two models on one input, and finding the layer at which they diverge."""
