"""From a checkpoint to a state dict, and the steps that change one."""
