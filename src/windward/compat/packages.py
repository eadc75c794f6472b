"""The command that installs what an import is missing."""

import importlib.util
import shlex

from windward.model.providers import PREFIX, is_shared_folder, provider_of, short_name

#: By the start of a module's path, where its package has another name.
_PACKAGES = {
    "MySQLdb": "mysqlclient",
    "PIL": "pillow",
    "attr": "attrs",
    "azure.identity": "azure-identity",
    "azure.storage.blob": "azure-storage-blob",
    "bs4": "beautifulsoup4",
    "bson": "pymongo",
    "cosmos": "astronomer-cosmos",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python",
    "dagfactory": "dag-factory",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "git": "GitPython",
    "github": "PyGithub",
    "gitlab": "python-gitlab",
    "google.api_core": "google-api-core",
    "google.auth": "google-auth",
    "google.oauth2": "google-auth",
    "google.protobuf": "protobuf",
    "googleapiclient": "google-api-python-client",
    "grpc": "grpcio",
    "jwt": "PyJWT",
    "kafka": "kafka-python",
    "mysql": "mysql-connector-python",
    "OpenSSL": "pyOpenSSL",
    "pkg_resources": "setuptools<81",
    "psycopg": "psycopg[binary]",
    "psycopg2": "psycopg2-binary",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "slack": "slackclient",
    "slugify": "python-slugify",
    "snowflake.connector": "snowflake-connector-python",
    "snowflake.snowpark": "snowflake-snowpark-python",
    "snowflake.sqlalchemy": "snowflake-sqlalchemy",
    "telegram": "python-telegram-bot",
}


def advice_on_provider(module: str) -> str:
    """For a module under `airflow.providers` that cannot be found."""
    provider = provider_of(module) or module
    if is_shared_folder(provider):
        return "Its provider is not installed. Run `windward providers add NAME`."
    name = short_name(provider)
    if is_installed(provider):
        return f"The installed {PREFIX}{name} does not have it. See its changelog, or add another version of it."
    return f"Its provider is not installed. Run `windward providers add {name}`."


def advice_on_library(module: str) -> str:
    parts = module.split(".")
    known = next((name for start, name in _PACKAGES.items() if f"{module}.".startswith(f"{start}.")), None)
    if parts[:2] == ["google", "cloud"] and parts[2:]:
        known = f"google-cloud-{parts[2].partition('_v1')[0].replace('_', '-')}"
    if known:
        return f"Run `pip install {shlex.quote(known)}` beside Windward."
    return (
        f"If it is a library, run `pip install {shlex.quote(parts[0].replace('_', '-'))}` beside Windward; "
        "if it is your own, put it in the DAG folder or in plugins/."
    )


def is_installed(provider: str) -> bool:
    try:
        spec = importlib.util.find_spec(provider)
    except ImportError:
        return False
    return bool(spec and spec.has_location)
