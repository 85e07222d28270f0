"""`train`: setting up a run, stepping its solver and watching it."""
