"""The task and asset state stores, and `ResumableJobMixin`, which keeps a job id in one."""

import asyncio
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any

from windward.model.assets import AssetSpec, alias_key
from windward.protocol.task_api import (
    MAX_STATE_BYTES,
    MAX_STATE_KEY_LENGTH,
    AssetScope,
    FindAssets,
    GetState,
    SetState,
    TaskScope,
)
from windward.sdk import runtime
from windward.sdk.assets import Asset, AssetAlias, AssetRef
from windward.sdk.execution.context import Context
from windward.sdk.logs import register_secrets

NEVER_EXPIRE = timedelta.max


class _Store:
    _name: str

    def __init__(self, launch: str) -> None:
        self._launch = launch

    def _scope(self) -> TaskScope | AssetScope:
        raise NotImplementedError

    def get(self, key: str, default: Any = None) -> Any:
        if not (kept := runtime.ask(GetState(self._scope(), self._checked(key)))):
            return default
        register_secrets(kept.secrets)
        return json.loads(kept.value)

    def set(self, key: str, value: Any) -> None:
        self._put(key, value, None)

    def delete(self, key: str) -> None:
        runtime.ask(SetState(self._launch, self._scope(), self._checked(key), None))

    def clear(self) -> None:
        runtime.ask(SetState(self._launch, self._scope(), None, None))

    async def aget(self, key: str, default: Any = None) -> Any:
        return await asyncio.to_thread(self.get, key, default)

    async def aset(self, key: str, value: Any, **options: Any) -> None:
        await asyncio.to_thread(self.set, key, value, **options)

    async def adelete(self, key: str) -> None:
        await asyncio.to_thread(self.delete, key)

    async def aclear(self) -> None:
        await asyncio.to_thread(self.clear)

    def _put(self, key: str, value: Any, retention: timedelta | None) -> None:
        key = self._checked(key)
        where = f"The value for {key[:60]!r} in {self._name}"
        if value is None:
            raise ValueError(f"{where} is None. To remove it, call delete().")
        try:
            _check_json(value, where)
            text = json.dumps(value).encode()
        except RecursionError:
            raise ValueError(f"{where} contains itself, or is nested too deeply. Flatten it.") from None
        if len(text) > MAX_STATE_BYTES:
            raise ValueError(f"{where} has {len(text):,} bytes, and the limit is 16 MiB. Keep a file's path instead.")
        runtime.ask(SetState(self._launch, self._scope(), key, text, retention))

    def _checked(self, key: object) -> str:
        if not isinstance(key, str) or not 0 < len(key) <= MAX_STATE_KEY_LENGTH or "\0" in key:
            raise ValueError(
                f"{key!r:.60} is not a key for {self._name}. Use text of 1 to {MAX_STATE_KEY_LENGTH} characters."
            )
        return str.__str__(key)


class TaskStateStore(_Store):
    """One task instance's own, through its retries and after it is cleared."""

    _name = "task_state_store"

    def __init__(self, launch: str, task: TaskScope) -> None:
        super().__init__(launch)
        self._task = task

    def _scope(self) -> TaskScope:
        return self._task

    def set(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        if retention is None:
            retention = timedelta(days=runtime.settings().state_store.default_retention_days) or NEVER_EXPIRE
        elif not isinstance(retention, timedelta):
            raise TypeError(f"The retention for {key!r:.60} is {retention!r}. Use a timedelta, or NEVER_EXPIRE.")
        # A plain one, since pendulum's Duration cannot be sent.
        self._put(key, value, None if retention == NEVER_EXPIRE else timedelta.__add__(timedelta(), retention))


class AssetStateStore(_Store):
    """One asset's own, shared by every task that has it as an inlet or an outlet."""

    _name = "asset_state_store"

    def __init__(self, launch: str, uri: str) -> None:
        super().__init__(launch)
        self._uri = uri

    def _scope(self) -> AssetScope:
        return AssetScope(self._uri)


class AssetStateStores(_Store):
    """By asset. If the task has only one, this is also that one's store."""

    _name = "asset_state_store"

    def __init__(self, launch: str, inlets: Iterable[Any], outlets: Iterable[Any]) -> None:
        super().__init__(launch)
        # What an outlet's alias will stand for is not known until the task is over.
        self._declared = [*inlets, *(each for each in outlets if not isinstance(each, AssetAlias))]

    def __getitem__(self, asset: Asset | AssetRef) -> AssetStateStore:
        if not isinstance(asset, Asset | AssetRef):
            raise TypeError(f"asset_state_store takes an asset, not {asset!r}. Use an Asset, or Asset.ref(name=...).")
        for key in asset.spec.keys if isinstance(asset, Asset) else [asset.key]:
            if found := next((each for each in self._assets if key in each.keys), None):
                return AssetStateStore(self._launch, found.uri)
        raise KeyError(f"asset_state_store has nothing for {asset!r}. Add it to the task's inlets or outlets.")

    def _scope(self) -> AssetScope:
        if len(uris := {each.uri for each in self._assets}) != 1:
            fix = "Choose one, as in asset_state_store[my_asset]." if uris else "Add one to its inlets or outlets."
            raise ValueError(f"asset_state_store needs one asset, and the task has {len(uris)}. {fix}")
        return AssetScope(uris.pop())

    @cached_property
    def _assets(self) -> list[AssetSpec]:
        return [asset for each in self._declared for asset in _meant_by(each)]


def _meant_by(declared: object) -> list[AssetSpec]:
    if isinstance(declared, AssetAlias):
        return runtime.ask(FindAssets(alias_key(declared.name)))
    if isinstance(declared, AssetRef):
        return runtime.ask(FindAssets(declared.key))[-1:] or [Asset(declared.key.partition(":")[2]).spec]
    return [declared.spec] if isinstance(declared, Asset) else []


def _check_json(value: object, where: str) -> None:
    """Stricter than `json`, which would hand back a tuple as a list, and a number's key as text."""
    if isinstance(value, dict):
        for key in (key for key in value if not isinstance(key, str)):
            raise ValueError(f"{where} has the key {key!r:.60}, which is not text. Convert it with str().")
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _check_json(item, where)
    elif not (value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        what = value if isinstance(value, float) else f"a {type(value).__name__}"
        raise ValueError(f"{where} holds {what}, which is not JSON. Use text, finite numbers, lists and dicts.")


log = logging.getLogger("airflow.task")


class ResumableJobMixin(ABC):
    """Put it before the operator among the bases, and return `execute_resumable(context)` from `execute`."""

    #: Where the job's id is kept in the task's state store.
    external_id_key = "remote_job_id"
    durable = True

    def __init__(self, *, durable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.durable = durable

    def execute_resumable(self, context: Context) -> Any:
        """Take up the job of an earlier attempt, unless there is none or it failed."""
        store = context.get("task_state_store") if self.durable else None
        if store is not None and (earlier := store.get(self.external_id_key)):
            status = self.get_job_status(earlier, context)
            log.info("The job of an earlier attempt, %s, has the status %s", earlier, status)
            if self.is_job_active(status):
                return self.poll_until_complete(earlier, context)  # Not get_job_result, in Airflow either.
            if self.is_job_succeeded(status):
                return self.get_job_result(earlier, context)
        job = self.submit_job(context)
        if store is not None and job is not None:
            store.set(self.external_id_key, job)
        self.poll_until_complete(job, context)
        return self.get_job_result(job, context)

    @abstractmethod
    def submit_job(self, context: Context) -> Any:
        """Returns the job's id, which must be JSON."""

    @abstractmethod
    def get_job_status(self, external_id: Any, context: Context) -> str: ...

    @abstractmethod
    def is_job_active(self, status: str) -> bool: ...

    @abstractmethod
    def is_job_succeeded(self, status: str) -> bool: ...

    @abstractmethod
    def poll_until_complete(self, external_id: Any, context: Context) -> Any:
        """Raises if the job fails."""

    @abstractmethod
    def get_job_result(self, external_id: Any, context: Context) -> Any: ...
