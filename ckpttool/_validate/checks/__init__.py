"""A module for each of the validator's checks."""
