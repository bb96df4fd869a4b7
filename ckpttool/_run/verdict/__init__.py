"""Whether two models' outputs are the same."""
