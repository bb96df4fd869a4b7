"""Records and byte-level operations that every other package shares. Imports no torch."""
