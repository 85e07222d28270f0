"""Reading images and labels, and storing them as LMDB data sets."""

from centerloss.preparation import prepare as prepare  # Until the export has moved.
