"""One resumable runner for every method and benchmark."""
