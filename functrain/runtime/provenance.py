"""The program behind a live run: what a checkpoint records of it, and how a start compares."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from attrs import evolve

from functrain.checkpoint.program import Change, Consent, Program, Settings, targets_in
from functrain.checkpoint.resume_plan import Place, ResumePlan, check_program
from functrain.checkpoint.schedule_record import ScheduleRecord, Schedules
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.core.toolkit import parse_target
from functrain.distributed.ranks import Ranks
from functrain.runtime.built import Built
from functrain.serialization.objects import cursors
from functrain.tensors import rng
from functrain.tensors.param_groups import Optimizers

_FORESEEN_STEPS = 1 << 20


class Provenance:
    """Make it on every rank, before anything is loaded. The config and the seed are the main one's.

    `own` are the objects that functrain saves, and a host saves the rest of what was `built`.
    A schedule replaces the schedulers that are `overruled`.
    After `check`, `changes` are those accepted.
    """

    def __init__(
        self,
        policy: Policy,
        own: Mapping[str, Any],
        config: Mapping[str, Any],
        built: Built,
        ranks: Ranks,
        overruled: Collection[str] = (),
    ) -> None:
        config, seed = ranks.on_main(lambda: (config, built.seed))
        hosted = [name for name in built.objects if name not in own]
        self.program = Program(policy, list(own), config, seed, hosted=hosted, overruled=overruled)
        self._saved = [name for name in own if name not in cursors(own)]
        self._built, self._settings, self._ranks = built, built.settings, ranks
        self._of_other_ranks: dict[str, Any] = {}
        self.changes: list[Change] = []

    def _as_this_rank_saw(self, plan: ResumePlan) -> dict[str, Any]:
        return {**plan.bookmarks, "settings": settings_in(plan.bookmarks, self._ranks)}

    def check(self, plan: ResumePlan, consent: Consent, place: Place, **found: Any) -> None:
        """Refuse a program that has changed. The stages' handlers have shaped the objects.

        `found` are further fields of the `Program`.
        """
        if plan.origin is None:
            return
        now = evolve(self.program, objects=self._saved, settings=self._settings.as_built(), **found)
        mine = evolve(plan, origin=evolve(plan.origin, bookmarks=self._as_this_rank_saw(plan)))
        self._compared = mine, now, consent, place
        everyones = self._ranks.on_each(lambda: check_program(*self._compared))
        self.changes = list(dict.fromkeys(each for theirs in everyones for each in theirs))

    def check_data(self, problems: Sequence[str]) -> list[Change]:
        """For what shows only once the loop runs. It makes no collective."""
        plan, program, consent, place = self._compared
        found = check_program(plan, evolve(program, data=problems), consent, place)
        return [each for each in found if each.name == "data"]

    def has_changed(self, name: str) -> bool:
        return any(each.name == name for each in self.changes)

    def begun_anew(self) -> list[str]:
        """An optimizer or scheduler of another class is never given the saved one's state."""
        return [name for name in self._built.objects if self.has_changed(f"{name}.class")]

    @contextmanager
    def loading(self, plan: ResumePlan, optimizers: Optimizers) -> Iterator[None]:
        """Around the load. Afterwards the program has won wherever it differs."""
        then = settings_in(plan.bookmarks, self._ranks)
        with self._settings.loading(then, self.begun_anew()):
            yield
        if self.has_changed("seed") and self._built.streams:
            rng.restore(self._built.streams, same_process=True)
        if self.has_changed("schedule"):
            optimizers.to_bases(targets_in(plan.bookmarks, plan.state))
        self.schedule = ScheduleRecord(
            self.program.policy, plan.bookmarks.get("schedule"), plan.state
        )
        seed, earlier = self.program.seed, plan.bookmarks.get("seeds")
        self._first_seed = earlier[0] if earlier and not self.has_changed("seed") else seed

    def look_ahead(self, state: TrainState, optimizers: Optimizers) -> None:
        """Show the optimizers the highest rates that this stage is to give them."""
        if optimizers.group_count() < 2:
            return
        peaks: dict[str, float] = {}
        for rates in Schedules(self.program.policy).ahead(
            self.schedule.spans(state), _FORESEEN_STEPS
        ):
            peaks |= {key: max(rate, peaks.get(key, rate)) for key, rate in rates.items()}
        targets = {parse_target(key): rate for key, rate in peaks.items()}
        optimizers.look_ahead(
            {
                (name, group): rate
                for (setting, group, name), rate in targets.items()
                if setting == "lr"
            }
        )

    def gather(self) -> None:
        """On every rank, before a save. A pipeline's stages each have settings of their own."""
        if (size := self._ranks.size) > 1 and (
            found := self._ranks.gather_on_main(self._settings.recorded(self.program.hosted))
        ):
            self._of_other_ranks = {f"{n}/{size}": e for n, e in enumerate(found) if e != found[0]}

    def summary(self) -> dict[str, Any]:
        return {"config": dict(self.program.config), "policy": self.program.described}

    def bookmarks(self, state: TrainState) -> dict[str, Any]:
        seeds = [] if self._first_seed is None else [self._first_seed, torch.initial_seed()]
        return {
            **self.summary(),
            "seeds": list(dict.fromkeys(seeds)),
            "schedule": self.schedule.spans(state),
            "settings": self._settings.recorded(self.program.hosted),
            **({"hosted": hosted} if (hosted := self.program.hosted) else {}),
            **({"rank_settings": self._of_other_ranks} if self._of_other_ranks else {}),
        }


def settings_in(bookmarks: Mapping[str, Any], ranks: Ranks) -> Settings:
    """Those that this rank had."""
    own = bookmarks.get("rank_settings", {}).get(f"{ranks.rank}/{ranks.size}")
    # A host may have sorted the keys of its JSON.
    return {
        name: dict(sorted(groups.items(), key=lambda each: each[1].get("number", 0)))
        for name, groups in (own or bookmarks.get("settings", {})).items()
    }
