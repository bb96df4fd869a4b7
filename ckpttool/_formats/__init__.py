"""Loaders and writers, a module per format. Nothing here runs code that a file names."""
