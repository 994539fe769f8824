"""Where a host stands inside a step, which the `TrainState` alone does not say."""

from functrain.checkpoint.record import Ledger
from functrain.core.state import TrainState


class Position:
    """A host evaluates, and ends an epoch, some hooks after the step whose checkpoint is saved.

    This tracks which of those are still owed, and hands that to a checkpoint as its `Ledger`.
    """

    def __init__(self, state: TrainState, ledger: Ledger) -> None:
        self._due_at = ledger.due_at
        self._ran_out_in = state.epoch if ledger.epoch_over else None
        self._step = state.step
        self._evaluations_before = state.evaluations - (ledger.scored_at == state.step)

    def note_batch(self, state: TrainState, *, last: bool) -> None:
        self._ran_out_in = state.epoch if last else None

    def note_update(self, before: TrainState, *, evaluation_due: bool) -> None:
        self._step, self._evaluations_before = before.step + 1, before.evaluations
        if evaluation_due:
            self._due_at = self._step

    def epoch_is_over(self, state: TrainState) -> bool:
        return self._ran_out_in == state.epoch

    def is_scored(self, state: TrainState) -> bool:
        return state.step == self._step and state.evaluations > self._evaluations_before

    def evaluation_was_due(self, state: TrainState) -> bool:
        return self._due_at == state.step

    def ledger(self, state: TrainState) -> Ledger:
        scored_at = state.step if self.is_scored(state) else None
        return Ledger(self.epoch_is_over(state), scored_at, self._due_at)
