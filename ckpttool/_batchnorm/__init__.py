"""Recomputing BatchNorm statistics, for `update_bn` and for the validator."""
