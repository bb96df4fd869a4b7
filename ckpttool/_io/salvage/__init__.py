"""Reading what remains of a save that was cut short."""
