"""Hook points on the vision side: the tower, the projector or resampler, and deepstack mergers."""
