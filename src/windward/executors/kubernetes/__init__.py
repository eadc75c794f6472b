"""The Kubernetes executor, which runs each launch in its own pod."""
