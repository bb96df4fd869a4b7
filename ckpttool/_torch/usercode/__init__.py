"""Importing and running the user's own code."""
