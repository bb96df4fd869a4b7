"""Searching the architectures that installed libraries register."""
