"""Start, monitor, time out and kill the processes that run user code."""
