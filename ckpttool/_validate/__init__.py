"""The validator: devices, workers, BatchNorm, replicas, activations."""
