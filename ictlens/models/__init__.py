"""The hooked model, its hook points and its families."""
