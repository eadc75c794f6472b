"""The task and asset state stores, and `ResumableJobMixin`, which keeps a job id in one."""

import asyncio
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, NamedTuple

from windward.model.assets import AssetSpec, alias_key
from windward.protocol import task_api
from windward.protocol.task_api import MAX_STATE_KEY_LENGTH, AssetScope, FindAssets, GetState, SetState, TaskScope
from windward.sdk import runtime
from windward.sdk.assets import Asset, AssetAlias, AssetRef
from windward.sdk.execution.context import Context
from windward.sdk.logs import register_secrets

log = logging.getLogger("airflow.task")

NEVER_EXPIRE = timedelta.max


class _StateStore:
    """A key-value store of JSON values on the server."""

    #: Its name in the context, for error messages.
    _name: str

    def __init__(self, launch: str, scope: TaskScope | AssetScope) -> None:
        self._launch = launch
        self._scope = scope

    def get(self, key: str, default: Any = None) -> Any:
        stored = runtime.ask(GetState(self._scope, self._check_key(key)))
        if not stored:
            return default
        register_secrets(stored.secrets)
        return json.loads(stored.value)

    def set(self, key: str, value: Any) -> None:
        self._put(key, value, None)

    def delete(self, key: str) -> None:
        runtime.ask(SetState(self._launch, self._scope, self._check_key(key), None))

    def clear(self) -> None:
        runtime.ask(SetState(self._launch, self._scope, None, None))

    async def aget(self, key: str, default: Any = None) -> Any:
        return await asyncio.to_thread(self.get, key, default)

    async def aset(self, key: str, value: Any, **options: Any) -> None:
        await asyncio.to_thread(self.set, key, value, **options)

    async def adelete(self, key: str) -> None:
        await asyncio.to_thread(self.delete, key)

    async def aclear(self) -> None:
        await asyncio.to_thread(self.clear)

    def _put(self, key: str, value: Any, retention: timedelta | None) -> None:
        key = self._check_key(key)
        where = f"The value for {key[:60]!r} in {self._name}"
        if value is None:
            raise ValueError(f"{where} is None. To remove it, call delete().")
        try:
            _check_json(value, where)
            text = json.dumps(value).encode()
        except RecursionError:
            raise ValueError(f"{where} contains itself, or is nested too deeply. Flatten it.") from None
        if len(text) > task_api.MAX_STATE_BYTES:
            raise ValueError(f"{where} has {len(text):,} bytes, and the limit is 16 MiB. Keep a file's path instead.")
        runtime.ask(SetState(self._launch, self._scope, key, text, retention))

    def _check_key(self, key: object) -> str:
        if not isinstance(key, str) or not 0 < len(key) <= MAX_STATE_KEY_LENGTH or "\0" in key:
            raise ValueError(
                f"{key!r:.60} is not a key for {self._name}. Use text of 1 to {MAX_STATE_KEY_LENGTH} characters."
            )
        return str.__str__(key)


class TaskStateStore(_StateStore):
    """`task_state_store`: values of one task instance, which survive its retries and a clear."""

    _name = "task_state_store"

    def set(self, key: str, value: Any, *, retention: timedelta | None = None) -> None:
        if retention is None:
            retention = timedelta(days=runtime.settings().state_store.default_retention_days) or NEVER_EXPIRE
        elif not isinstance(retention, timedelta):
            raise TypeError(f"The retention for {key!r:.60} is {retention!r}. Use a timedelta, or NEVER_EXPIRE.")
        # Convert it to a standard timedelta, since pendulum's Duration cannot be sent.
        self._put(key, value, None if retention == NEVER_EXPIRE else timedelta.__add__(timedelta(), retention))


class AssetStateStore(_StateStore):
    """The values of one asset, shared by every task that has it as an inlet or an outlet."""

    _name = "asset_state_store"


class AssetStateStores(_StateStore):
    """`asset_state_store`: the store of each of the task's assets. With only one asset, it is that asset's store."""

    _name = "asset_state_store"

    def __init__(self, launch: str, inlets: Iterable[Any], outlets: Iterable[Any]) -> None:
        self._launch = launch
        # The assets of an outlet alias are not known until the task has finished.
        self._declared = [*inlets, *(outlet for outlet in outlets if not isinstance(outlet, AssetAlias))]

    def __getitem__(self, asset: Asset | AssetRef) -> AssetStateStore:
        if not isinstance(asset, Asset | AssetRef):
            raise TypeError(f"asset_state_store takes an asset, not {asset!r}. Use an Asset, or Asset.ref(name=...).")
        keys = asset.spec.keys if isinstance(asset, Asset) else [asset.key]
        for key in keys:
            for spec in self._assets:
                if key in spec.keys:
                    return AssetStateStore(self._launch, AssetScope(spec.uri))
        raise KeyError(f"asset_state_store has nothing for {asset!r}. Add it to the task's inlets or outlets.")

    @property
    def _scope(self) -> AssetScope:  # type: ignore[override]
        uris = {asset.uri for asset in self._assets}
        if len(uris) != 1:
            fix = "Choose one, as in asset_state_store[my_asset]." if uris else "Add one to its inlets or outlets."
            raise ValueError(f"asset_state_store needs one asset, and the task has {len(uris)}. {fix}")
        return AssetScope(uris.pop())

    @cached_property
    def _assets(self) -> list[AssetSpec]:
        return [asset for declared in self._declared for asset in _resolve_assets(declared)]


class ResumeDecision(NamedTuple):
    """What an attempt does about the job of an earlier one."""

    action: Literal["reconnect", "already_succeeded", "submit"]
    external_id: Any = None
    status: str | None = None


class ResumableJobMixin(ABC):
    """Lets a retry reconnect to the external job that an earlier attempt started.

    Put it before the operator in the base classes, and return `execute_resumable(context)` from `execute`.
    """

    external_id_key = "remote_job_id"
    durable = True

    def __init__(self, *, durable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.durable = durable

    def execute_resumable(self, context: Context) -> Any:
        """Continue the job of an earlier attempt. Submit a new one if there is none, or if it failed."""
        action, job, _ = self.get_resume_decision(context)
        if action == "reconnect":
            return self.poll_until_complete(job, context)  # Airflow does not call get_job_result either.
        if action == "submit":
            job = self.submit_job(context)
            self.persist_job_id(context, job)
            self.poll_until_complete(job, context)
        return self.get_job_result(job, context)

    def get_resume_decision(self, context: Context) -> ResumeDecision:
        """Look up the job of an earlier attempt. A deferrable operator calls this instead of `execute_resumable`."""
        store = context.get("task_state_store") if self.durable else None
        earlier = None if store is None else store.get(self.external_id_key)
        if not earlier:
            return ResumeDecision("submit")
        status = self.get_job_status(earlier, context)
        log.info("The job of an earlier attempt, %s, has the status %s", earlier, status)
        if self.is_job_active(status):
            return ResumeDecision("reconnect", earlier, status)
        return ResumeDecision("already_succeeded" if self.is_job_succeeded(status) else "submit", earlier, status)

    def persist_job_id(self, context: Context, external_id: Any) -> None:
        """Store the id of a job that has just been submitted, for a later attempt."""
        store = context.get("task_state_store") if self.durable else None
        if store is not None and external_id is not None:
            store.set(self.external_id_key, external_id)

    @abstractmethod
    def submit_job(self, context: Context) -> Any:
        """Start the job, and return its id, which must be JSON data."""

    @abstractmethod
    def get_job_status(self, external_id: Any, context: Context) -> str: ...

    @abstractmethod
    def is_job_active(self, status: str) -> bool: ...

    @abstractmethod
    def is_job_succeeded(self, status: str) -> bool: ...

    @abstractmethod
    def poll_until_complete(self, external_id: Any, context: Context) -> Any:
        """Wait for the job to finish. Raise an exception if it fails."""

    @abstractmethod
    def get_job_result(self, external_id: Any, context: Context) -> Any: ...


def _resolve_assets(declared: object) -> list[AssetSpec]:
    if isinstance(declared, AssetAlias):
        return runtime.ask(FindAssets(alias_key(declared.name)))
    if isinstance(declared, AssetRef):
        return runtime.ask(FindAssets(declared.key))[-1:] or [Asset(declared.key.partition(":")[2]).spec]
    return [declared.spec] if isinstance(declared, Asset) else []


def _check_json(value: object, where: str) -> None:
    """Raise ValueError unless JSON preserves the value. `json` would turn a tuple into a list, and a key into text."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"{where} has the key {key!r:.60}, which is not text. Convert it with str().")
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _check_json(item, where)
    elif not (value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        what = value if isinstance(value, float) else f"a {type(value).__name__}"
        raise ValueError(f"{where} holds {what}, which is not JSON. Use text, finite numbers, lists and dicts.")
