"""Scoring a model on data: exactly, over uneven batches and several workers."""
