"""The diff engine: what differs between two sets of weights, and why."""
