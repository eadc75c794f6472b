"""Classes that providers have dropped, rebuilt on their successors. Each module imports its provider."""
