"""What a run writes about itself, on the main rank: its journal, outline and trackers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from functrain.checkpoint import resume
from functrain.checkpoint.store import Resumed
from functrain.core.declaration import declaration_of
from functrain.core.description import as_text, describe
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.journal.commands import Mailbox
from functrain.journal.outline import this_machine, write_outline
from functrain.journal.parent import read_parent
from functrain.journal.repetition import Repetition
from functrain.journal.writer import Journal
from functrain.runtime import changes
from functrain.serialization.objects import cursors
from functrain.storage import lock as folders
from functrain.trackers.protocol import RunInfo

if TYPE_CHECKING:
    from functrain.runtime.run import Run


class Logs:
    """On the other ranks it is never opened, and has no `journal` or `mailbox`."""

    def __init__(self, run: "Run", policy: Policy, config: dict[str, Any], on_change: str) -> None:
        self._run, self._policy, self._config, self._on_change = run, policy, config, on_change
        self._described = describe(policy)
        self.journal: Journal | None = None
        self.mailbox: Mailbox | None = None
        self.repetition: Repetition | None = None
        self._outlined: Any = None

    def open(self, root: Path, state: TrainState, resumed: Resumed | None) -> bool:
        """Returns whether this is a fork that has not yet saved anything of its own."""
        run, self._root, parent = self._run, root, read_parent(root)
        name, bookmarks = (resumed.name, resumed.bookmarks) if resumed else (None, {})
        is_new_fork = bool(resumed and parent and parent.mark not in bookmarks.get("lineage", ()))
        if resumed and not is_new_fork:  # which is meant to differ
            is_moved = any(each._has_changed for each in cursors(run.store.objects).values())
            is_moved |= resumed.ranks != run.ranks.size
            self.repetition = changes.compare(
                resumed, root, self._config, self._policy, self._on_change, is_moved=is_moved
            )
        if resumed:
            resume.refuse_to_repeat(root, resumed.name, state.step, self._policy)
        try:
            self.journal = Journal(root, run.store.claim.segment)
        except OSError as error:
            raise folders.unwritable(run.folder, error) from error
        policies, storage = tuple(map(as_text, self._described)), run.store.catalog.storage
        self._details = {
            "resumed_from": name,
            "ranks": run.ranks.size,
            "storage": storage.describe("") if run.has_storage else None,
            "config": self._config,
            "policy": self._described,
        }
        self.journal.start(state, bookmarks.get("journal"), self._details)
        self.mailbox = Mailbox(root, bookmarks.get("told", {}))
        limits = dict(declaration_of(self._policy).limits)
        forked_from = parent.folder if parent else None
        info = RunInfo(run.folder, state, self._config, policies, limits, name, None, forked_from)
        run.trackers.start(info, bookmarks.get("trackers", {}), is_parents=is_new_fork)
        return is_new_fork

    def update_outline(self, state: TrainState) -> None:
        if self.journal is not None and (news := (state.best, state.stages)) != self._outlined:
            self._outlined = news
            write_outline(self._root, {**self._details, "machine": this_machine()}, state)

    def bookmarks(self) -> dict[str, Any]:
        """For a checkpoint: how far the logs have come, and what run and program this is."""
        run, told = self._run, self.mailbox and self.mailbox.done
        return {
            "journal": self.journal and self.journal.position(),
            "trackers": run.trackers.flush(),
            "optimizers": run.optimizers.as_built(),
            "lineage": dict(run.store.lineage.cuts),
            "config": self._config,
            "policy": self._described,
            **({"told": dict(told)} if told else {}),
        }
