"""Pictures of results. Each module draws plain data, and matplotlib is imported only then."""
