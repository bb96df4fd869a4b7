"""Work on all the checkpoints of a training run."""
