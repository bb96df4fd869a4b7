"""Reading and writing checkpoints. Nothing here runs code that a file names."""
