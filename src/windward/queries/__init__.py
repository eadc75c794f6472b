"""Read-only queries on the store, for the CLI, the API, the web UI, running tasks and the scheduler.

The web layer does not import the store. It gets its transaction from `reader.Reader`, and the store's own read
functions that it needs are exported here by subject, as re-exports.
"""
