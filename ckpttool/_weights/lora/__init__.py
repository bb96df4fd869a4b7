"""Merging a LoRA, as peft stores one, into the weights that it adapts."""
