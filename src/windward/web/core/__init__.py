"""What the REST API and the web UI share: request context, security, masking and middleware."""
