"""What functrain puts inside a host's checkpoint, as JSON values that any host can store."""

from collections.abc import Mapping
from typing import Any

import attrs
from attrs import frozen

from functrain.core import checks
from functrain.core.serialize import from_plain, to_plain
from functrain.core.state import Kind, TrainState
from functrain.errors import StateError

FORMAT = 1


@frozen
class Ledger:
    """What a resumed host would not tell the policy again, or would tell it twice.

    `epoch_over`: the data has run out, and `EpochEnded` is still to come.
    `scored_at`: the state's step, if that has had an evaluation.
    `due_at`: the last step after which the host was about to evaluate on its own schedule.
    """

    epoch_over: bool = False
    scored_at: int | None = None
    due_at: int | None = None


@frozen
class Record:
    """`run` tells one run from another. `checkpoint` is None where the host saved by itself."""

    state: TrainState
    run: str
    checkpoint: str | None
    kind: Kind
    bookmarks: Mapping[str, Any]
    ledger: Ledger

    def to_plain(self) -> dict[str, Any]:
        parts = {"state": to_plain(self.state), "ledger": attrs.asdict(self.ledger)}
        return {"format": FORMAT, **attrs.asdict(self, recurse=False), **parts}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Record":
        try:
            fields = dict(plain)
            checks.readable_format("functrain's part of a checkpoint", fields.pop("format"), FORMAT)
            fields.update(state=from_plain(fields["state"]), ledger=Ledger(**fields["ledger"]))
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"functrain's part of this checkpoint is incomplete or altered: {error!r:.200}"
            ) from None
