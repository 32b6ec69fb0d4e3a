"""Ways to change how a model answers, and the registry of their names."""
