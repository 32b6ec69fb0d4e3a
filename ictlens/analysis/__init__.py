"""Probes and shifts. Everything here takes tensors and needs no model."""
