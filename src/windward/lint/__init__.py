"""Find common errors in DAG files without running a task."""
