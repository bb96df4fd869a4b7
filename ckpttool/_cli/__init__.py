"""A module per command. Each parses and renders, nothing else."""
