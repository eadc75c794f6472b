"""The SDK: the classes and functions that DAG files and running tasks use."""
