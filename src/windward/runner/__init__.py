"""The processes that run user code: they parse DAG files, and run tasks, callbacks and triggers."""
