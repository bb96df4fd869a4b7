"""A module for each command, which parses its arguments."""
