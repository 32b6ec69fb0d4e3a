"""Small values and plumbing that every other folder uses. Nothing here needs a model."""
