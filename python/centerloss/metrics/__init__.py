"""Scores for features and predictions, in NumPy alone."""
