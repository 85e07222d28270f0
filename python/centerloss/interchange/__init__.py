"""`import` and `export`: models to and from other programs."""
