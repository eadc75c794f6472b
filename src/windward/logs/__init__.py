"""Task logs: one text file per attempt."""
