"""The one way to run a model: its inputs, a pass, the verdict on its outputs, and its scores."""
