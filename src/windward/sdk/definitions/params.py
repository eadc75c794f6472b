"""Params: the values that a run can be given, with their defaults and schemas."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from windward.model.params import ParamSpec, schema_problem
from windward.sdk.exceptions import ParamValidationError
from windward.sdk.execution.context import Context
from windward.sdk.execution.templates import Resolvable
from windward.sdk.parse_context import NOTSET


class Param:
    """A param's default and description. Other keywords, such as `type`, `enum` and `minimum`, are JSON Schema."""

    def __init__(
        self, default: Any = NOTSET, description: str | None = None, source: str | None = None, **keywords: Any
    ) -> None:
        self.value = default
        self.source = source
        self.description = description
        self.schema: dict[str, Any] = keywords.pop("schema") if "schema" in keywords else keywords

    @property
    def has_value(self) -> bool:
        return self.value is not NOTSET and self.value is not None

    def resolve(self, value: Any = NOTSET, suppress_exception: bool = False) -> Any:
        """Validate `value`, or else the default. Store it as the param's value, and return it."""
        value = self.value if value is NOTSET else value
        problem = "it has no value" if value is NOTSET else schema_problem(value, self.schema)
        if problem:
            if suppress_exception:
                return None
            raise ParamValidationError(problem)
        self.value = value
        return value

    def dump(self) -> dict[str, Any]:
        return {"value": self.value, "description": self.description, "schema": self.schema}

    serialize = dump

    @staticmethod
    def deserialize(data: Mapping[str, Any], version: int) -> Param:
        return Param(data["value"], data["description"], data.get("source"), schema=data["schema"])

    def spec(self) -> ParamSpec:
        """Return the param as the server stores it. A JSON form of the default is enough, as tasks read the file."""
        return ParamSpec(
            has_default=self.value is not NOTSET,
            default=None if self.value is NOTSET else as_json(self.value),
            description=self.description and str(self.description),
            schema=as_json(self.schema),
        )


class ParamsDict(MutableMapping[str, Any]):
    """A mapping that holds Params, and returns their validated values."""

    def __init__(self, dict_obj: Mapping[str, Any] | None = None, suppress_exception: bool = False) -> None:
        self._params: dict[str, Param] = {}
        self.suppress_exception = suppress_exception
        for key, value in _raw_params(dict_obj or {}).items():
            self._params[key] = value if isinstance(value, Param) else Param(value)

    def __getitem__(self, key: str) -> Any:
        return self._resolve(key, self._params[key], NOTSET)

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, Param):
            self._params[key] = value
        else:  # A new Param, since the old one may be the DAG's, which other tasks share.
            old = self._params.get(key)
            new = Param(description=old.description, schema=old.schema) if old else Param()
            self._resolve(key, new, value)
            self._params[key] = new

    def __delitem__(self, key: str) -> None:
        del self._params[key]

    def __contains__(self, key: object) -> bool:
        return key in self._params

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        return repr(self.dump())

    def __copy__(self) -> ParamsDict:
        return ParamsDict(self, self.suppress_exception)

    def update(self, other: Any = (), /, **more: Any) -> None:
        super().update(_raw_params(other), **more)

    def get_param(self, key: str) -> Param:
        return self._params[key]

    def dump(self) -> dict[str, Any]:
        """Return the value of each param, with None for an invalid one."""
        return {key: param.resolve(suppress_exception=True) for key, param in self._params.items()}

    serialize = dump

    @staticmethod
    def deserialize(data: Mapping[str, Any], version: int) -> ParamsDict:
        return ParamsDict(data)

    @staticmethod
    def filter_params_by_source(params: ParamsDict, source: str) -> ParamsDict:
        return ParamsDict({key: param for key, param in params._params.items() if param.source == source})

    def validate(self) -> dict[str, Any]:
        """Return the value of each param. Raises ParamValidationError for an invalid one."""
        return {key: self[key] for key in self}

    def _resolve(self, key: str, param: Param, value: Any) -> Any:
        try:
            return param.resolve(value, self.suppress_exception)
        except ParamValidationError as error:
            raise ParamValidationError(f"Param {key!r} is invalid: {error}.") from None


class DagParam(Resolvable):
    """A placeholder for an argument of a `@dag` function. A task resolves it to the run's value of that param."""

    def __init__(self, current_dag: Any, name: str, default: Any = NOTSET) -> None:
        if default is not NOTSET:
            current_dag.params[name] = default
        self.name = name

    def resolve(self, context: Context) -> Any:
        if self.name not in context["params"]:
            raise ParamValidationError(f"Param {self.name!r} has no value. Give it a default, or put it in the conf.")
        return context["params"][self.name]


def as_json(value: object) -> Any:
    """Return a value as plain JSON data: sets become lists, other objects strings, and huge integers floats."""

    def number(text: str) -> float:
        return int(text) if abs(int(text)) < 2**63 else float(text)

    text = json.dumps(value, skipkeys=True, default=lambda item: list(item) if isinstance(item, set) else str(item))
    return json.loads(text, parse_int=number, parse_constant=str)


def _raw_params(params: Any) -> Any:
    return params._params if isinstance(params, ParamsDict) else params
