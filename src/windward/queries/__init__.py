"""Read-only queries on the store, for the CLI, the API, the web UI, running tasks and the scheduler."""
