"""Starts, watches, times out and kills the processes that run user code."""
