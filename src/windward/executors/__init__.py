"""Where a launch goes."""
