"""Checkpoints inside ZIP, tar and gzip files. No member's name is ever a path on the disk."""
