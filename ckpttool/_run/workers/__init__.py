"""Choosing devices, and starting and supervising a process for each."""
