"""What a DAG file is built from: DAGs, operators, task groups, dependencies and decorators."""
