"""Data sets, questions and scoring rules. Nothing here imports torch."""
