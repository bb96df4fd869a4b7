"""Giving other frameworks' weights the names and layouts of a torch model."""
