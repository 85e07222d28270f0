"""A trained run put to use: features, answers and galleries."""
