"""Treating several layers of a model as the one layer that computes the same."""
