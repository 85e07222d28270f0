"""`evaluate`, `calibrate` and `suspects`: how well a model does on labelled data."""
