"""A pod for each launch."""
