"""The hooked model, its families, and the shared-prefix path through it."""
