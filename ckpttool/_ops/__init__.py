"""A module per operation. Each composes the packages below and returns records."""
