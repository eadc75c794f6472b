"""Find DAG files, parse them in runners, and parse them again when they change."""
