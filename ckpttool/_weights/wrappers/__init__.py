"""Telling which segments of a key are wrappers, such as DataParallel's `module`."""
