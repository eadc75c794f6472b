"""What a DAG file touches."""
