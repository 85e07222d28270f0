"""The errors that this package raises."""


class Error(ValueError):
    """Bad input or settings. The message says what, where and what to change."""


class NotFinite(Error):
    """A model gives features that are infinite or NaN, as a diverged one does."""
