"""A module for each kind of change to a state dict."""
