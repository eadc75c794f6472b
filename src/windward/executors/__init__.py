"""Executors, which get each launch to a process: on this machine, a Celery worker or a Kubernetes pod."""
