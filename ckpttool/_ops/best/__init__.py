"""`best`: from a run's files to the best model that they hold."""
