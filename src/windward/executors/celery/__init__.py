"""Launches through a Celery broker. A message has only a launch's id and its token; a worker gets the rest by HTTP."""
