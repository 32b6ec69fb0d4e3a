"""Testing a checkpoint on this machine before a long run."""
