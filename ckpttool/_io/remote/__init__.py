"""Files and folders behind URLs. Nothing here is imported for a local path."""
