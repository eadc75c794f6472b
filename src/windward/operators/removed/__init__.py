"""Classes that providers have dropped, each on its successor. A module here needs its provider."""
