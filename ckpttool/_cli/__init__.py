"""A module for each command. They parse arguments and print reports, and do nothing else."""
