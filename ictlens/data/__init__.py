"""Fetching the benchmarks' data."""
