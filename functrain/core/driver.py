"""The driver: the one order in which events and their consequences happen.

The runner, the hosts, `simulate` and replay all hand their events to a `Driver`. They differ only
in the `World` that it acts on, so they cannot disagree about what follows from an event.

    metrics still waiting ─▶ the event ─▶ metrics that have arrived ─▶ an interruption

Each of those is *settled* before the next begins:

1. The event is reduced. Effects such as rates, logs and rollbacks are performed at once.
2. If weights are to be evaluated or saved, the guards first see every step's metrics, and the
   weights are checked for NaN.
3. The evaluation runs and is reduced.
4. All requests to save become one checkpoint of the settled state, unless the run diverged.
5. The best weights are restored, and then checkpoints are removed, if that was asked.
6. If a stage is over, `StageEnded` and `StageStarted` are settled in the same way.

If an evaluation or an effect raises, the run is interrupted and saved before the error goes on.
"""

from collections import deque
from collections.abc import Sequence

from functrain.core.audience import Audience
from functrain.core.commands import TOLD, obey, refusal
from functrain.core.counts import still_awaited
from functrain.core.declaration import declaration_of
from functrain.core.description import shown
from functrain.core.effects import (
    Effect,
    EndStage,
    EnterStage,
    Evaluate,
    RemoveCheckpoints,
    Restore,
    RestoreBest,
    Save,
    SetRate,
    Transition,
)
from functrain.core.events import (
    CheckpointsRemoved,
    Diverged,
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Forked,
    Interrupted,
    Measured,
    RunEnded,
    RunStarted,
    StageEnded,
    StageStarted,
    StepEnded,
    Told,
)
from functrain.core.reducer import Policy, advance, apply, members
from functrain.core.state import Kind, TrainState, after_step, replace, step_name
from functrain.core.world import Unperformed, World
from functrain.errors import ConfigError, EffectError

_DEFERRED = (Evaluate, Save, RestoreBest, RemoveCheckpoints, EndStage)
_KEEP_IT = "Keep what each call returns, as in `state = runner.step(state, metrics)`."


class Driver:
    """`state` is always the latest one, also after an exception."""

    def __init__(self, policy: Policy, state: TrainState, world: World) -> None:
        self.state, self._world = state, world
        self._audience = Audience(policy)
        self._beside_stages = [e for e in members(policy) if not declaration_of(e).stages]
        self._rollbacks = 0
        self._names = declaration_of(policy).evaluations
        # The step of the last evaluations, and their names, while the weights are those.
        self._scored: tuple[int, set[str | None]] = -1, set()
        # An error that is raised once the run has been saved.
        self._failure: Exception | None = None
        # The counts that the policy goes by, until a step has reported each.
        self._awaited: Sequence[str] = declaration_of(policy).counts
        self._first_step = state.step
        # The states that the loop was given at this step, and that later ones have replaced.
        self._replaced: deque[TrainState] = deque(maxlen=16)

    def start(self, missing: Sequence[str] = (), forked: Forked | None = None) -> TrainState:
        """Begin or resume. `missing` are checkpoints that the state holds and the disk lacks."""
        if forked:
            self.settle(forked)
        if lost := sorted(self.state.checkpoints.intersection(missing)):
            self._world.warn(f"the run no longer has the checkpoints {lost}")
            # A best stays the best, so that no other is taken for it, and it can be put back.
            bests = {score.checkpoint for score in self.state.best.values()}
            if forgotten := [name for name in lost if name not in bests]:
                self.settle(CheckpointsRemoved(forgotten))
        self.settle(RunStarted())
        return self.state

    def step(self, event: StepEnded) -> TrainState:
        world = self._world
        if self._awaited:
            steps = self.state.step - self._first_step
            self._awaited = still_awaited(self._awaited, self.state, event, steps)
        self.settle(event)
        while world.ready:
            self.settle(world.ready.popleft())
        return self.state if world.interruption is None else self.heed()

    def dispatch(self, event: Event) -> TrainState:
        """Any event of a run under way."""
        if isinstance(event, StepEnded):
            return self.step(event)
        if isinstance(event, Failed):
            self.settle(event)  # with no metrics first, as the device may be what failed
            return self.state
        self._replaced.append(self.state)
        rollbacks = self._rollbacks
        self.catch_up()
        if isinstance(event, Evaluated | RunEnded):
            self.check_weights()
        if isinstance(event, RunEnded):
            self.heed()
            self.settle(event)
            return self.state
        if isinstance(event, Evaluated) and self._rollbacks > rollbacks:
            self._world.warn("ignoring an evaluation of weights since rolled back")
        elif isinstance(event, Told) and (reason := refusal(self.state, event)):
            self._world.warn(f"{event} is refused: {reason}")
        elif self.state.healthy or not isinstance(event, EpochEnded):
            # A loop that breaks on a signal reports the epoch's end, though most of it is to come.
            self.settle(event)
        return self.heed()

    def catch_up(self) -> TrainState:
        """Show the policy the metrics of every step so far."""
        self._world.fetch()
        while self._world.ready:
            self.settle(self._world.ready.popleft())
        return self.state

    def check_weights(self, requests: list[Effect] | None = None) -> None:
        """Ruined weights end the run, unless a guard rolls them back."""
        is_open = self.state.stopped is None or self.state.stopped.reason != "diverged"
        if is_open and (ruin := self._world.diverged(self.state)):
            self.settle(ruin, requests)

    def heed(self) -> TrainState:
        """Stop, if that has been requested."""
        if self._world.interruption is not None and self.state.healthy:
            self.catch_up()
            self.settle(self._world.interruption)
        return self.state

    def adopt(self, given: TrainState) -> None:
        """Go on from a state that the loop has edited, but never from one that is out of date."""
        latest = self.state
        if not isinstance(given, TrainState) or given.step != latest.step:
            raise ConfigError(
                f"the run is at step {latest.step}, and was given {given!r:.60}. {_KEEP_IT}"
            )
        if given is latest:
            return
        stale = [each for each in self._replaced if each.step == latest.step]
        if any(given is each for each in stale):
            self._world.warn(f"a state was dropped, so the run goes on from its own. {_KEEP_IT}")
        elif given.saves < latest.saves or (
            given.held != latest.held and any(each.held == given.held for each in stale)
        ):
            raise ConfigError(
                f"this state is an edit of an outdated one, so it lacks checkpoints. {_KEEP_IT}"
            )
        else:
            self._replaced.append(latest)
            self.state = given

    def settle(self, event: Event, requests: list[Effect] | None = None) -> None:
        """Reduce this one event, and carry out all that follows from it.

        Within another event's settling, requests that have to wait only join its `requests`.
        """
        before = state = self.state
        if type(event) is Measured:
            policies = self._audience[Measured]
        elif type(event) is StepEnded:
            state = after_step(state, event)
            policies = self._audience.of_step(state, event)
        else:
            state, policies = advance(state, event), self._audience[type(event)]
            policies = [*policies, self._obey] if type(event) is Told else policies
            if type(event) is Evaluated:
                earlier = self._scored[1] if self._scored[0] == state.step else set()
                self._scored = state.step, earlier | {event.name}
        state, effects = apply(policies, state, event)
        if type(event) is Diverged and not state.stopped:
            state = replace(state, stopped=before.stopped)
        if state.stages and not isinstance(event, StepEnded | Measured):
            # Wherever in the chain a rate is set, it must reach the groups that a stage adds.
            effects = tuple(sorted(effects, key=lambda each: type(each) is not EnterStage))
        for effect in effects:
            if type(effect) is not SetRate and self._is_lost(effect, requests):
                # Policies are pure, so their answer can be dropped and asked for again.
                return self.settle(event, requests)
        self.state, world = state, self._world
        world.record(event, state, effects)
        waiting = [] if requests is None else requests
        for effect in effects:
            if type(effect) is SetRate:  # first, as it comes every step
                world.perform(effect, state)
            elif isinstance(effect, _DEFERRED):
                self._defer(effect, event, waiting)
            elif isinstance(effect, TrainState):
                raise ConfigError(
                    "a policy returned a state among its effects. The toolkit's functions return "
                    "(state, effects), so write `return hold_next(state, ...)`."
                )
            else:
                try:
                    world.perform(effect, state)
                except Exception as error:
                    self._absorb(error, Unperformed(before, event, effect))
                    if type(effect) is EnterStage:  # so a resume comes to the boundary again
                        self.state = before
                        break
                if isinstance(effect, Restore):
                    self._rollbacks, self._scored = self._rollbacks + 1, (-1, set())
        if requests is not None:
            return None
        if waiting or self._failure:
            self._conclude(waiting, before, is_dump=isinstance(event, Failed))
        elif state.held is not before.held:
            _refuse_unsaved(state)
        return None

    def _conclude(self, requests: list[Effect], before: TrainState, *, is_dump: bool) -> None:
        try:
            self._answer(requests, before, is_dump=is_dump)
        finally:
            failure, self._failure = self._failure, None
            if failure:  # which a failure to save must not hide
                raise failure
        if self.state.healthy:
            self._wind_up(requests)
        if end := next((each for each in requests if isinstance(each, EndStage)), None):
            self._change_stage(end)

    def _absorb(self, error: Exception, cause: Unperformed | None) -> None:
        if self._failure or not self._world.absorbs(error, cause, self.state):
            self._failure = None
            raise error
        self._failure = error

    def _obey(self, state: TrainState, event: Event) -> Transition:
        """A second score for the same weights would count twice against patience."""
        state, effects = obey(state, event)
        step, scored = self._scored
        if step != state.step or Evaluate() not in effects:
            return state, effects
        missing = [] if None in scored else [each for each in self._names if each not in scored]
        return state, (*(Evaluate(name=name) for name in missing), Save())

    def _change_stage(self, end: EndStage) -> None:
        for bound in (StageEnded(end.restores), StageStarted()):
            if self.state.stopped or self._world.is_cut_off():
                return
            self.settle(bound)

    def _is_lost(self, effect: Effect, requests: list[Effect] | None) -> bool:
        """If this restores a held checkpoint that cannot be loaded, tell the policy so."""
        if not isinstance(effect, Restore) or effect.checkpoint not in self.state.checkpoints:
            return False
        if self._world.can_restore(effect):
            return False
        self.settle(CheckpointsRemoved([effect.checkpoint], lost=True), requests)
        return effect.checkpoint not in self.state.checkpoints

    def _defer(self, effect: Effect, event: Event, requests: list[Effect]) -> None:
        if type(effect) not in _DEFERRED:
            self._world.perform(effect, self.state)  # a user's subclass, which may have a handler
        stop = self.state.stopped
        if stop and not stop.normal and not _survives(effect, stop.reason, event):
            self._world.warn(f"{shown(effect)} is refused, as the run has stopped: {stop.message}")
        requests.append(effect)

    def _answer(self, requests: list[Effect], before: TrainState, *, is_dump: bool) -> None:
        world = self._world
        if not is_dump:
            world.fetch()
            while world.ready:
                self.settle(world.ready.popleft(), requests)
            if self._failure or any(isinstance(each, Evaluate | Save) for each in requests):
                self.check_weights(requests)
        done: list[Evaluate] = []
        while self.state.healthy and not self._failure:
            if (request := _next_evaluation(requests, done)) is None:
                break
            done.append(request)
            later: list[Effect] = []
            before_it, answer = self.state, None
            try:
                if (answer := world.evaluate(request, self.state)) is not None:
                    self.settle(answer, later)
            except Exception as error:
                is_unheard = answer is not None and self.state is before_it
                self._absorb(error, Unperformed(before_it, answer, request) if is_unheard else None)
            if any(type(each) is Evaluate and _is_covered(each, done) for each in later):
                world.warn(
                    "a policy answers an evaluation with Evaluate, and gets no second one of the "
                    "same weights. To have one, ask for it on an event of your own."
                )
            requests += later
        if self._failure:
            self.settle(Interrupted(type(self._failure).__name__), requests)
        if saves := [request for request in requests if isinstance(request, Save)]:
            weights_only = all(save.weights_only for save in saves)
            self._save(before, "dump" if is_dump else "weights" if weights_only else "resumable")
        else:
            _refuse_unsaved(self.state)

    def _save(self, before: TrainState, kind: Kind) -> None:
        state = self.state
        stop, name = state.stopped, state.next_checkpoint
        if stop and stop.reason == "diverged" and kind != "dump":
            self.state = replace(state, best=before.best, top_k=before.top_k, held=before.held)
            return
        if stop and not stop.normal and (kind == "dump" or name not in state.checkpoints):
            # An unbroken run has no such checkpoint, so it must leave no mark on the state.
            name = f"{step_name(state.step)}-{stop.reason}"
        else:
            state = replace(state, saves=state.saves + 1)
        self._world.save(state, name, kind)
        self.state = state

    def _wind_up(self, requests: Sequence[Effect]) -> None:
        restores = [each for each in requests if isinstance(each, RestoreBest)]
        if (
            len(restores) > 1
        ):  # the run has ended within a stage, and its own best has the last word
            _, own = apply(self._beside_stages, self.state, RunEnded())
            restores.sort(key=own.__contains__)
        for each in restores:
            self._world.restore_best(each.monitor, self.state)
            self._scored = -1, set()
        state = self.state
        removals = [each for each in requests if isinstance(each, RemoveCheckpoints)]
        if removals:
            keep = _bests(state) if all(each.keep_best for each in removals) else frozenset()
            keep = keep.union(state.held.get(TOLD, ()))  # someone was promised these
            self._world.remove(keep)
            later: list[Effect] = []
            self.settle(CheckpointsRemoved(sorted(state.checkpoints - keep)), later)
            self._answer(later, state, is_dump=False)
            self._wind_up([each for each in later if isinstance(each, RestoreBest)])


def _next_evaluation(requests: Sequence[Effect], done: Sequence[Evaluate]) -> Evaluate | None:
    """Trials come first, and then it goes by name, so that the chain's order changes nothing."""
    wanted = (each for each in requests if type(each) is Evaluate and not _is_covered(each, done))
    return min(wanted, key=lambda each: (not each.trial, each.name or ""), default=None)


def _is_covered(request: Evaluate, done: Sequence[Evaluate]) -> bool:
    return any(each.trial <= request.trial and each.name in (None, request.name) for each in done)


def _survives(effect: Effect, reason: str, event: Event) -> bool:
    """Whether a request is carried out in a run that diverged, failed or was interrupted."""
    if not isinstance(effect, Save):
        return isinstance(effect, EndStage)  # which a resume takes up
    # An interruption asks for a save whatever came before it, and a divergence speaks for itself.
    return reason != "diverged" or isinstance(event, Failed | Interrupted)


def _bests(state: TrainState) -> frozenset[str]:
    best = frozenset(each.checkpoint for each in map(state.best_saved, state.best) if each)
    # If no best was ever saved, the run must not be left with no weights at all.
    return frozenset(filter(None, best or sorted(state.checkpoints)[-1:]))


def _refuse_unsaved(state: TrainState) -> None:
    if state.next_checkpoint in state.checkpoints:
        raise EffectError(
            f"a policy holds the checkpoint {state.next_checkpoint!r}, but none asked to write "
            "it. Return Save() together with the state that holds it."
        )
