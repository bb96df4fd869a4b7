"""The command line. It parses, calls one function of `_ops`, and prints the result."""
