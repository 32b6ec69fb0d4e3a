"""Causal tools: change one part of a run, and see how a metric moves."""
