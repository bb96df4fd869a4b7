"""Turning what the search found into a recipe that covers every key."""
