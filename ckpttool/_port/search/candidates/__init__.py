"""Which old weights a new one could be, and how likely each is."""
