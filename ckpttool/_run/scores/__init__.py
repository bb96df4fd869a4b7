"""How well a model's outputs agree with the labels."""
