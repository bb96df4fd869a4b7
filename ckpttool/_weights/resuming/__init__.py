"""Editing a whole training checkpoint where it stands, so that training can go on."""
