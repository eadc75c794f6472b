"""Adds the generated type stubs for `airflow` to the wheel."""

import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Stubs(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            return
        sys.path.insert(0, str(Path(self.root, "src")))
        from windward.compat.names import stub_files

        self.folder = tempfile.TemporaryDirectory()
        for name, text in (*stub_files(), ("airflow/py.typed", "")):  # mypy skips stubs that lack the marker.
            file = Path(self.folder.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
        build_data["force_include"][self.folder.name] = "windward/_shim"
