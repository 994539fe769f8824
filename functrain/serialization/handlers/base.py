"""What a handler does, as it is done for any object with `state_dict` and `load_state_dict`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from functrain.errors import CheckpointError
from functrain.serialization import tree
from functrain.serialization.devices import Copier
from functrain.serialization.layout import ObjectLayout, layout_for
from functrain.serialization.objects import holds_weights, module_of
from functrain.serialization.placement import Part
from functrain.serialization.reshard import Seat
from functrain.serialization.sharing import Sharing, find_sharing, with_sharing
from functrain.serialization.stored import CheckpointFiles, on_the_host, resolve


class Source(NamedTuple):
    """What a load reads. `parameters` are those of all the modules that are loaded, by name.

    `undo` is run if any object turns out not to fit.
    """

    files: CheckpointFiles
    seat: Seat
    parameters: Mapping[str, Tensor]
    undo: ExitStack


class ObjectHandler:
    """A save calls `part`. A load calls `check` on all objects, then `load`, then `finish`."""

    #: Whether its tensors are loaded into live ones, and so need never be built.
    loads_in_place = False
    #: Whether a checkpoint of other ranks gives each rank what it needs, and not just rank 0's.
    is_resharded = False

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        self.module, self.holds_weights = module_of(value), holds_weights(name, value)
        self._saved: Any = None
        self._sharing: Sharing = {}

    def read(self) -> Any:
        """The whole state dict, with the live tensors."""
        return self.value.state_dict()

    def write(self, state: Any) -> None:
        """Load a state dict that is in memory."""
        self.value.load_state_dict(state)

    def copied_keys(self) -> Collection[str]:
        """Where `write` only copies from a tensor, which can then stay on the host."""
        return self.value._copied_keys() if isinstance(self.value, Copier) else ()

    def is_lazy(self) -> bool:
        """Whether it creates tensors when it sees its first batch, and cannot be read till then."""
        return False

    def weights(self) -> list[tuple[str, str, Tensor]]:
        """The tensors to search for NaN, with their keys and roles. It makes no collective."""
        return [(key, "unknown", each) for key, each in tree.tensors_in(self.read())]

    def changed(self) -> set[str]:
        """The keys that it would leave out, had they not changed on this rank."""
        return set()

    def part(self, objects: Mapping[str, Any], changed: Collection[str]) -> Part:
        """What a checkpoint stores of it. `changed` has those keys of all ranks."""
        sharing = self.sharing_in(state := self.read())
        return self._part(state, **({"sharing": sharing} if sharing else {}))

    def sharing_in(self, state: Any) -> Sharing:
        """Weights and an optimizer's state are tied by the program that builds them."""
        return find_sharing(state) if type(self) is ObjectHandler else {}

    def _part(self, state: Any, **details: Any) -> Part:
        return Part({"weights": self.holds_weights, **details}, *tree.split(state, repr(self.name)))

    def is_rolled_back(self, layout: ObjectLayout) -> bool:
        """A rollback moves tensors only. Counters go forward."""
        return bool(layout["tensors"])

    def check(self, layout: ObjectLayout, source: Source) -> list[str]:
        """Why the saved state does not fit. If it does, it is kept for `load`."""
        layout = layout_for(layout, source.seat.rank or 0)
        self._saved, self._sharing = source.files.outline(layout), layout.get("sharing", {})
        return []

    def load(self) -> None:
        self.write(with_sharing(self._built(self._saved), self._sharing))

    def _built(self, saved: Any) -> Any:
        live = self.read()
        if copied := set(self.copied_keys()):
            saved = {
                key: resolve(each, live.get(key), on_the_host) if key in copied else each
                for key, each in saved.items()
            }
        return resolve(saved, live)

    def finish(self) -> None:
        """All objects have been loaded."""

    @contextmanager
    def blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"{self.name!r} refused its state from {where}: {error}"
            raise CheckpointError(message) from error


class SchedulerHandler(ObjectHandler):
    def is_rolled_back(self, layout: ObjectLayout) -> bool:
        return False


class CursorHandler(ObjectHandler):
    is_resharded = True

    def part(self, objects: Mapping[str, Any], changed: Collection[str]) -> Part:
        return self._part(self.read(), cursor=True)

    def is_rolled_back(self, layout: ObjectLayout) -> bool:
        return False
