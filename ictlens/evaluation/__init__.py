"""Scoring methods beside their controls, and comparing fits."""
