"""What every package shares: errors, notes and their codes, limits, keys and text."""
