"""A pass through a model that leaves it, and the process, as they were."""
