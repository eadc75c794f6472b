"""Triggers that update an asset from outside."""

from dataclasses import dataclass

from windward.model.ids import digest
from windward.protocol import values
from windward.sdk.triggers import BaseEventTrigger


@dataclass
class AssetWatcher:
    """While an unpaused DAG waits for its asset, each event of its trigger is an event of that asset."""

    name: str
    trigger: BaseEventTrigger

    def __post_init__(self) -> None:
        if not isinstance(self.trigger, BaseEventTrigger):
            raise ValueError(
                f"The trigger of watcher {self.name!r} is a {type(self.trigger).__name__}. It must be a "
                "BaseEventTrigger, such as FileDeleteTrigger, since any other may fire for ever on one condition."
            )

    @property
    def version(self) -> str:
        """Changes with the trigger's arguments, which may be secret and so stay in the file."""
        try:
            return digest(values.encode(self.trigger.serialize()))
        except (values.UnencodableError, NotImplementedError) as error:
            raise ValueError(f"the trigger of watcher {self.name!r} cannot be described: {error}") from None
