"""Finding the architecture and the arguments that give a file's keys and shapes."""
