"""A host's save cannot tick, so the files that it writes show its progress."""

from typing import Any

from functrain.checkpoint.store import Payload
from functrain.distributed.progress import watched


class Watched:
    def __init__(self, payload: Payload) -> None:
        self._payload, self.save = payload, watched(payload.save)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._payload, name)
