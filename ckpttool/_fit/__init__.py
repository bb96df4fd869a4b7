"""Fitting weights to a target, and the one answer to "would it load?"."""
