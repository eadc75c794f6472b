"""Answers `import airflow`. A module rather than a package, so that a real Airflow beside it never picks it up."""

from windward.compat.finder import install

install(__name__)
