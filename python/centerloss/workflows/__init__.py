"""The jobs behind the commands: convert, train, evaluate, compare and use a model."""
