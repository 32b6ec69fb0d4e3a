"""Object detectors that run a model."""
