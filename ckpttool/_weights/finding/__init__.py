"""Finding the sets of weights in a checkpoint, and selecting one."""
