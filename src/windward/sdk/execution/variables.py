"""Variables: a secrets backend, `AIRFLOW_VAR_<KEY>` in the environment, then the database."""

import json
import os
from typing import Any

from windward.model.errors import suggestion
from windward.protocol.task_api import GetVariable, ListNames, SetVariable
from windward.sdk import parse_context, runtime
from windward.sdk.exceptions import AirflowRuntimeError
from windward.sdk.execution import connections
from windward.sdk.logs import register_secrets, sensitive_names
from windward.sdk.parse_context import NOTSET
from windward.secrets.masking import secrets_of_variable


class Variable:
    @classmethod
    def get(cls, key: str, default: Any = NOTSET, deserialize_json: bool = False, *, default_var: Any = NOTSET) -> Any:
        """Airflow 2 calls the fallback `default_var`, and Airflow 3 `default`."""
        outside, own = connections.ask_secrets_backend("Variable", key), _look_up(key)
        text = own if outside.value is None else _as_text(outside.value)
        if text is None:
            if (fallback := default_var if default is NOTSET else default) is NOTSET:
                raise outside.noted_on(_missing(key))
            return fallback
        _hide(key, text, from_backend=outside.value is not None)
        return _parsed(key, text) if deserialize_json else text

    @classmethod
    def set(cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        text = json.dumps(value, indent=2) if serialize_json else str(value)
        _hide(key, text)
        runtime.ask(SetVariable(key, text, description))

    @classmethod
    def update(cls, key: str, value: Any, serialize_json: bool = False) -> None:
        """Like `set`, for a Variable that must already exist."""
        cls.get(key)
        cls.set(key, value, serialize_json=serialize_json)

    @classmethod
    def setdefault(cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False) -> Any:
        if (found := cls.get(key, None, deserialize_json)) is not None:
            return found
        if default is None:
            raise ValueError(f"Variable.setdefault({key!r}) needs a default other than None.")
        cls.set(key, default, description, serialize_json=deserialize_json)
        return default

    @classmethod
    def delete(cls, key: str) -> None:
        runtime.ask(SetVariable(key, None))

    @classmethod
    def keys(cls, prefix: str | None = None) -> list[str]:
        """The stored keys. Those of the environment are not listed."""
        return [key for key in runtime.ask(ListNames(of_connections=False)) if key.startswith(prefix or "")]


def _look_up(key: str) -> str | None:
    text = os.environ.get(f"AIRFLOW_VAR_{key.upper()}")
    if text is None and (row := runtime.ask(GetVariable(key))):
        text = row.text
        register_secrets(row.secrets)
    return text


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _hide(key: str, text: str, *, from_backend: bool = False) -> None:
    """Mask the Variable's secrets. The server knows them already, unless they come from a secrets backend."""
    register_secrets(secrets_of_variable(key, text, sensitive_names()), everywhere=from_backend)


def _parsed(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        error.add_note(f"Variable {key!r} is not JSON. Correct it, or read it without deserialize_json.")
        raise


def _missing(key: str) -> Exception:
    kind = KeyError if parse_context.dialect().rules.missing_variable_is_key_error else AirflowRuntimeError
    error = kind(f"Variable {key} does not exist")
    fix = f"Create it with `windward variables set`, or set AIRFLOW_VAR_{key.upper()}."
    error.add_note(suggestion(key, Variable.keys(), fix))
    vars(error)["windward_missing"] = "Variable", str(key)
    return error
