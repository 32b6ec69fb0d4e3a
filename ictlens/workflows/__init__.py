"""Whole jobs: the demo, and the reproduction of the paper."""
