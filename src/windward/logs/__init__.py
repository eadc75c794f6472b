"""Task logs: one text per attempt."""
