"""Packages that have cluster policies."""


def add_policy_package(root, name, source):
    """Write a package with an `airflow.policy` entry point to a folder, for PYTHONPATH."""
    (info := root / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1")
    (info / "entry_points.txt").write_text(f"[airflow.policy]\n_ = {name}")
    (root / f"{name}.py").write_text(f"from airflow.policies import hookimpl\n{source}")
