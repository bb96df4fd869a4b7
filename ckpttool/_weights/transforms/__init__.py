"""What a step can do to values, whatever their keys: join, rearrange, fold and resize."""
