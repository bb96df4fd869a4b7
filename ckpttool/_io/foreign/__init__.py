"""Other frameworks' files, each read through its own library. None is written."""
