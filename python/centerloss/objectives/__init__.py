"""The losses that a net can be trained with."""
