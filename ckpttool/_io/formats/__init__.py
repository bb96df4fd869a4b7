"""A module for each format, which defines its `FORMAT`. `registry.FORMATS` lists them."""
