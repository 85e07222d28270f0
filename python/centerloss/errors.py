"""The error that this package raises for a caller's mistake."""


class Error(ValueError):
    """Bad input or settings. The message says what, where and what to change."""
