"""`identify`: what a file records of its model, the operation, and its result."""
