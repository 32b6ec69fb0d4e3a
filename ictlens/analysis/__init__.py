"""Probes, mean shifts, causal effects and similarity."""
