"""Reading images and labels, and storing them as LMDB data sets."""
