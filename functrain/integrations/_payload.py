"""A host's save and restore, with what a run needs around them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain.checkpoint.store import Payload
from functrain.distributed.progress import watched
from functrain.serialization.objects import module_of
from functrain.tensors.modules import reshard


class HostsPayload:
    def __init__(self, host: Payload, objects: Mapping[str, Any]) -> None:
        self._host, self._objects, self.how_to_resume = host, objects, host.how_to_resume

    def after_commit(self, resumable: Path) -> None:
        self._host.after_commit(resumable)

    def save(self, folder: Path, weights_only: bool) -> None:
        self._reshard()
        # A host's save cannot tick, so the files that it writes show its progress.
        watched(self._host.save)(folder, weights_only)

    def restore(self, folder: Path, weights_only: bool) -> None:
        self._reshard()
        self._host.restore(folder, weights_only)

    def _reshard(self) -> None:
        """An evaluation leaves FSDP2's root gathered, and a host would take that for the model."""
        for module in map(module_of, self._objects.values()):
            if module is not None:
                reshard(module)
