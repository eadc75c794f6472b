"""The configuration that the drill's DAGs share. Each DAG has its own DuckDB file."""

import os
from pathlib import Path

from cosmos import ExecutionConfig, ExecutionMode, LoadMode, ProfileConfig, ProjectConfig, RenderConfig

PROJECT = Path(__file__).with_name("shop")
DATA = Path(os.environ["SHOP_DATA"])


def config(name, mode="local", *, fault="", load=LoadMode.DBT_MANIFEST, profile=None, execution=None, **operator_args):
    """Return the arguments of a DbtDag or a DbtTaskGroup. `fault` tells the model `orders` how to fail."""
    variables = {"SHOP_DATABASE": str(DATA / f"{name}.duckdb"), "SHOP_FAULT": fault}
    manifest = DATA / "target/manifest.json" if load is LoadMode.DBT_MANIFEST else None
    return {
        "project_config": ProjectConfig(PROJECT, env_vars=variables, manifest_path=manifest),
        "profile_config": profile or ProfileConfig("shop", "dev", profiles_yml_filepath=PROJECT / "profiles.yml"),
        "execution_config": ExecutionConfig(execution_mode=ExecutionMode(mode), **execution or {}),
        "render_config": RenderConfig(load_method=load),
        "operator_args": operator_args,
    }
