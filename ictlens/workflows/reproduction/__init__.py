"""The paper's experiments as one workflow."""
