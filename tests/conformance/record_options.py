"""Record the names and default values of Airflow's options in src/windward/settings/airflow_options.json.

Usage: python record_options.py PYTHON_OF_AIRFLOW_2 PYTHON_OF_AIRFLOW_3
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = Path(__file__).parents[2] / "src/windward/settings/airflow_options.json"
#: Airflow generates these keys, or they hold an address that Windward does not give to tasks.
GENERATED = ("secret_key", "jwt_secret", "fernet_key", "sql_alchemy_conn", "broker_url")


def observe(output):
    """Write what the Airflow of this interpreter answers in an empty home."""
    from airflow.configuration import conf, create_default_config_parser, retrieve_configuration_description

    def values(parser):
        found = {(section, key): parser.get(section, key) for section in parser.sections() for key in parser[section]}
        return {
            " ".join(name): text.replace(os.environ["AIRFLOW_HOME"], "{AIRFLOW_HOME}")
            for name, text in found.items()
            if not name[1].endswith(GENERATED)
        }

    core = values(create_default_config_parser(retrieve_configuration_description(include_providers=False)))
    parser = getattr(conf, "_provider_config_fallback_default_values", None)
    providers = values(parser or conf._provider_cfg_config_fallback_default_values)
    renamed = {" ".join(old[:2]): " ".join(new) for new, old in conf.deprecated_options.items()}
    for new, (old, _) in conf.deprecated_sections.items():
        renamed |= {name.replace(new, old, 1): name for name in providers if name.startswith(f"{new} ")}
    Path(output).write_text(json.dumps({"core": core, "providers": providers, "renamed": renamed}))


def run_in(python):
    with tempfile.TemporaryDirectory() as home:
        output = Path(home, "options.json")
        subprocess.run([python, "-P", __file__, "--observe", output], env={"AIRFLOW_HOME": home}, check=True)
        return json.loads(output.read_text())


def merge(two, three):
    """Return each option's default, or its default in each version if they differ."""
    merged = two | three
    merged |= {name: {"2": two[name], "3": three[name]} for name in two.keys() & three if two[name] != three[name]}
    return merged


def record(python2, python3):
    two, three = run_in(python2), run_in(python3)
    options = {kind: merge(two[kind], three[kind]) for kind in ("core", "providers")}
    options["renamed"] = two["renamed"] | three["renamed"]
    TARGET.write_text(json.dumps(options, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "--observe":
        observe(sys.argv[2])
    else:
        record(*sys.argv[1:])
