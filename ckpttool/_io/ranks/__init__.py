"""Checkpoints of which each rank saved a part: DeepSpeed's, FSDP's and Meta's."""
