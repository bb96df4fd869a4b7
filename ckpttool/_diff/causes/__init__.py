"""Explaining differences: each module recognises one family of causes."""
