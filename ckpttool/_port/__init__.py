"""Proof by outputs: comparing two models, and finding the mapping between their weights."""
