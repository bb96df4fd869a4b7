"""Recipes: steps as plain data, which people read, edit and replay."""
