"""The bridge between records and live torch objects."""
