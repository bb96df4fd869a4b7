"""Working on bytes a block at a time: threads, streaming, temporary files and arithmetic."""
