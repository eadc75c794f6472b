"""The HTTP server: the REST API, the web UI and the workers' API."""
