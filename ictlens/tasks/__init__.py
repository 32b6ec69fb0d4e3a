"""Benchmarks and their scorers. Nothing here imports torch."""
