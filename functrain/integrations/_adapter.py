"""What the built-in hosts share beyond `Embedding`: nothing that follows a saved step is lost.

A host calls hooks after the step, or the evaluation, at which a policy saves.

    the step's own hooks   are called early, before the weights are evaluated or saved
    all later ones         are `owed`: the checkpoint names them, and a resume calls them

A hook at an epoch's end may need what the epoch has left in memory. So a signal waits for such
hooks, and a checkpoint that was made before them is followed by another.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from functrain.checkpoint.catalog import Catalog, read_state
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Record
from functrain.core.checks import unused
from functrain.core.events import Event
from functrain.core.state import TrainState
from functrain.distributed.dtensor import local
from functrain.integrations._embedding import Embedding
from functrain.integrations._hosts import numbers_in
from functrain.integrations._notes import Notes, of_all_ranks
from functrain.runtime.built import Built
from functrain.runtime.world import Hosting
from functrain.serialization import safetensors
from functrain.serialization.objects import named_parameters
from functrain.tensors import rng

EVALUATION = "evaluation"


class Adapter(Embedding):
    """Its methods are for the adapters, and are no part of the public API."""

    _may_load_streams = False

    #: The host's name, if it reads the data, and so may read ahead, regroup and accumulate.
    reader: str | None = None
    #: The names of the host's hooks that are still to come for the last step.
    owed: list[str]
    #: Those hooks of the step in hand that come after ours. Each may give what undoes its call.
    early: list[Callable[[], ExitStack | None]]
    _scores: Mapping[str, Any] | None
    _is_saved_before_hooks: bool

    # What an adapter provides.

    def notes(self) -> Notes:
        """What a resume needs to know of this rank's place in the loop. It makes no collective."""
        return {}

    def seek(self, state: TrainState, is_own: bool) -> list[str]:
        """Bring the data to its place, or say why not. `saved_notes` may be another rank's."""
        return []

    def is_repeatable(self, state: TrainState) -> bool:
        """After `seek`: whether the next batch will be bit for bit what it was before a crash."""
        return True

    def make_up(self) -> None:
        """Call the hooks that are `owed`. The run has started."""
        super()._after_start()

    def compared(self, objects: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of `start`, and any others whose settings the host would load."""
        return objects

    def likely_groups(self, optimizer: Any) -> Iterator[Sequence[Mapping[str, Any]]]:
        """For an optimizer that was loaded too early: what its groups may have been built as."""
        return iter(())

    def also_saved(self) -> Sequence[Any] | None:
        """What the host saves besides the objects of `start`, or None if that cannot be known."""
        return ()

    def may_evaluate(self) -> bool:
        """Whether the host, or a hook of the user's, could evaluate without being asked."""
        return True

    def finds_its_place(self) -> bool:
        """Whether it can go on in mid-epoch with no feed."""
        return True

    def before_save(self) -> None:
        """On every rank, before `notes`."""
        return

    # What an adapter calls.

    @property
    def saved_notes(self) -> Notes:
        return self._notes

    @property
    def saved_objects(self) -> list[Any]:
        """Those that functrain saves, besides what the host does."""
        return list(self._options.objects.values())

    @property
    def scheduler_name(self) -> str:
        """What the host's scheduler is called. A user may have given that name to an object."""
        return unused("scheduler", self._options.objects)

    @property
    def begins_anew(self) -> set[str]:
        """While the host loads: the objects that must be given nothing."""
        return self._loading.anew if self._loading else set()

    @property
    def epoch_is_over(self) -> bool:
        """Whether the data has run out, and `end_epoch` is still to come."""
        return self._position.epoch_is_over(self.state)

    @property
    def owes_evaluation(self) -> bool:
        is_unscored = self._position.evaluation_was_due(self.state) and self._wants_hosts_score
        return self.state.healthy and (is_unscored or EVALUATION in self.owed)

    def saved_state(self) -> TrainState:
        has_run = not self._options.fresh and Catalog(self.folder).names()
        return read_state(self.folder) if has_run else TrainState()

    def has_accepted(self, name: str) -> bool:
        return self._running().world.has_accepted(name)

    def refuse_data(self, problems: Sequence[str]) -> None:
        """For what shows only once the loop runs. It raises, unless "data" is accepted."""
        if problems:
            self._running().world.feeds.object_to(problems)

    def paid(self, name: str) -> None:
        """This hook has been called. If the next one fails, the run is saved as it is now."""
        self.owed = [each for each in self.owed if each != name]
        self._streams_between_steps = rng.capture() if self.owed else None

    @contextmanager
    def paying(self, name: str) -> Iterator[None]:
        """Around a hook. A checkpoint that it makes does not owe it, unless it has failed."""
        before = self.owed
        self.paid(name)
        self._streams_between_steps = rng.capture()
        try:
            yield
        except Exception:
            self.owed = before
            raise
        self.paid(name)

    def expect_hooks_with_memory(self) -> None:
        """The epoch's last batch is done, and hooks of the user's are to come."""
        self._running().world.defers_signals = True

    def after_hooks(self, *, ends_epoch: bool) -> None:
        """The last hook of the epoch has been called."""
        run, self._streams_between_steps = self._running(), None
        run.world.defers_signals = False
        if ends_epoch:
            self.end_epoch()
        self._heed(run.driver_at(self.state).heed())
        if self._is_saved_before_hooks:
            run.save_unheld("after-hooks")
        self._is_saved_before_hooks = False

    @contextmanager
    def editing_groups(self) -> Iterator[None]:
        """Around a hook that adds or edits parameter groups. It sees bases, as a handler does."""
        optimizers = self._running().world.optimizers
        if not optimizers.scheduled_rates():
            yield
            return
        with optimizers.showing_bases():
            yield
        self._rate_watch.keep_the_policys(overrule=True)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around hooks that the run has heard from already."""
        self._is_repeating = True
        try:
            with rng.shielded():
                yield
        finally:
            self._is_repeating = False

    # A hook that is called early may report something, while the run is in the middle of an event.

    def step(self, metrics: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        super().step(metrics, **keywords)
        self._report_waiting()
        if self.owed:
            self._streams_between_steps = rng.capture()

    def log(self, values: Mapping[str, Any]) -> None:
        if not (self.is_running and self._is_repeating):
            super().log(values)

    def dispatch(self, event: Event) -> None:
        self._running()
        if self._is_early:
            self._waiting.append(partial(self.dispatch, event))
        elif not self._is_repeating:
            super().dispatch(event)
            self._report_waiting()

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        self._running()
        if self._is_early:
            self._scores = numbers_in(metrics)
        else:
            streams = self._streams_between_steps
            super().evaluated(metrics)
            self._streams_between_steps = streams if self.owed else None

    def _catch_up(self) -> None:
        self._is_early = True
        try:
            if self.early:
                self._muted.close()
            while self.early:
                if muted := self.early.pop(0)():
                    self._muted.enter_context(muted)
        finally:
            self._is_early = False

    def _report_waiting(self) -> None:
        if (scores := self._scores) is not None:
            self._scores = None
            self.evaluated(scores)
        while self._waiting:
            self._waiting.pop(0)()

    def finish(self, *, close: bool = True) -> None:
        self._running().world.defers_signals = False
        super().finish(close=close)

    def close_run(self, error: BaseException | None = None) -> None:
        if self._hosted_run is not None:
            self._muted.close()
        super().close_run(error)

    # Embedding's own steps.

    def _hosting(self, objects: Mapping[str, Any]) -> Hosting:
        self.owed, self.early, self._hosted = [], [], objects
        self._muted = ExitStack()
        self._waiting: list[Callable[[], None]] = []
        self._scores = None
        self._is_early = self._is_repeating = self._is_saved_before_hooks = False
        return (
            super()
            ._hosting(objects)
            ._replace(
                others=self.also_saved,
                may_evaluate=self.may_evaluate(),
                finds_its_place=self.finds_its_place(),
                catch_up=self._catch_up,
                before_save=self._gather_notes,
            )
        )

    def _compared(self, objects: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.compared(objects)

    def _likely_groups(self, optimizer: Any) -> Iterator[Sequence[Mapping[str, Any]]]:
        yield from super()._likely_groups(optimizer)
        yield from self.likely_groups(optimizer)

    def _own_notes(self) -> dict[str, Any]:
        pending = None
        if self._micro_batches:
            pending = self._micro_batches.state_dict() | {"gradients": list(self._gradients())}
        return {**self.notes(), "owed": self.owed, "scores": self._scores, "pending": pending}

    def _gather_notes(self) -> None:
        ranks = self._running().ranks
        self.before_save()
        self._gathered = of_all_ranks(ranks.all_do(self._own_notes), ranks)

    def _save(self, folder: Path, draft: Manifest) -> None:
        super()._save(folder, draft)
        if draft.kind == "resumable":
            self._is_saved_before_hooks = self._running().world.defers_signals
            if gradients := self._micro_batches and self._gradients():
                folder.mkdir(parents=True, exist_ok=True)
                with (folder / self._gradients_file()).open("wb") as file:
                    file.writelines(safetensors.blocks(gradients))

    def _restore(self, folder: Path, weights_only: bool) -> None:
        super()._restore(folder, weights_only)
        self._scores = None  # they are those of other weights

    def _before_start(self, built: Built, record: Record | None, is_own: bool) -> None:
        self.owed, self._scores = self._notes.get("owed", []), self._notes.get("scores")
        if record is not None and self._will_train(record):
            problems = self._running().ranks.all_do(partial(self.seek, record.state, is_own))
            built.data = [*problems, *self._take_up_gradients(is_own)]
            built.is_repeatable &= not self._running().ranks.any(
                not self.is_repeatable(record.state)
            )

    def _after_start(self) -> None:
        if self.reader:
            self._note_unknown_batches(f"{self.reader} read the data by itself")
        self._report_waiting()
        self.make_up()

    # An update that was half made at the save.

    def _gradients_file(self) -> str:
        return f"functrain-gradients-{self._running().ranks.rank}.safetensors"

    def _gradients(self) -> dict[str, torch.Tensor]:
        named = named_parameters(self._hosted).items()
        return {name: local(each.grad).to_dense() for name, each in named if each.grad is not None}

    def _take_up_gradients(self, is_own: bool) -> list[str]:
        if not (pending := self._notes.get("pending")):
            return []
        if not (is_own and self._origin_folder):
            return ["it was saved between two batches of one update, and lacks their gradients"]
        self._micro_batches.load_state_dict(pending)
        named, path = named_parameters(self._hosted), self._origin_folder / self._gradients_file()
        if names := pending["gradients"]:
            with path.open("rb") as file:
                reader = safetensors.Reader(file, str(path))
                for name in names:
                    gradient = named[name].grad = torch.zeros_like(named[name])
                    reader.fill(name, local(gradient))
        return []
