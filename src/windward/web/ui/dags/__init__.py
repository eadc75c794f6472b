"""The DAG list, and the tabs and actions of one DAG."""
