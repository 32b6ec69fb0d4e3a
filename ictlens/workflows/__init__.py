"""Whole jobs from files to files: question files, fits, the demo, and the reproduction of the paper."""
