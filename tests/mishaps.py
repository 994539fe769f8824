"""Random runs that are killed and meddled with between starts. `make kills` tries many.

    python -m tests.mishaps --trials 1000

Each start is a forked process, which a real SIGKILL ends at a random file operation.
"""

import argparse
import json
import os
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import attrs
import torch
from torch import nn

import functrain as ft
from functrain import history, policies
from functrain.checkpoint.catalog import Catalog
from functrain.core.state import step_of
from functrain.errors import CheckpointError
from tests import chains, job

AUDITED = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link")
# These take nothing from the run, so it must end as the unbroken one does.
HARMLESS = ("nothing", "copy in", "archive", "put back", "move machine")
HARMFUL = ("move out", "damage", "drop a policy", "drop an object")


@attrs.define
class Plan:
    members: list
    scores: list
    losses: list
    options: dict


def draw_plan(random):
    def ends_for_good(member):
        state = ft.TrainState()
        return ft.core.RemoveCheckpoints in map(type, ft.reduce(member, state, ft.RunEnded())[1])

    members = [each for each in chains.members(random) if not ends_for_good(each)]
    members.append(policies.request(ft.every(steps=random.randint(2, 7)), ft.Save()))
    scores, losses, _ = chains.results(random)
    options = {"background": random.random() < 0.3, "sync_every": random.choice([1, 1, 4])}
    return Plan(members, scores, losses, options)


def train(plan, folder, storage, *, without=None):
    torch.manual_seed(0)
    model, norm = nn.Linear(2, 1), nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    objects = {"model": model, "optimizer": optimizer, "norm": norm}
    objects.pop(without, None)
    policy = ft.chain(*(each for each in plan.members if each is not without))

    def step(batch):
        optimizer.zero_grad()
        model(norm(torch.randn(4, 2))).square().mean().backward()
        optimizer.step()
        return plan.losses[runner.state.step % chains.STEPS]

    def evaluate():
        return plan.scores[runner.state.step]

    options = plan.options | {"objects": objects, "evaluate": evaluate, "storage": storage}
    with ft.Runner(policy, folder, trackers=[], **options) as runner:
        state = ft.fit(runner, ft.Feed([0, 1, 2, 3, 4]), step)
    return attrs.evolve(state, elapsed=0.0), model.weight.tolist(), norm.running_mean.tolist()


def start(root, kill_at, *arguments, **options):
    """Returns the outcome, which is None after a kill or a refusal, and what functrain said."""
    said, result = root / "said", root / "result"
    said.write_text("")
    result.unlink(missing_ok=True)
    if (child := os.fork()) == 0:
        log, left = said.open("a", buffering=1), [kill_at]

        def audit(event, details):
            if event in AUDITED and str(root) in str(details[0]):
                left[0] -= 1
                if left[0] == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_: print(message, file=log)
            os.fsync = lambda descriptor: None  # a dying process does not lose the page cache
            sys.addaudithook(audit)
            outcome = train(*arguments, **options)
            left[0] = -1
            result.write_bytes(pickle.dumps(outcome))
        except ft.FunctrainError as error:
            print("refused:", error, file=log)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
    return pickle.loads(result.read_bytes()) if result.exists() else None, said.read_text()


def manifests(root):
    """The whole checkpoints below `root`, wherever they are, by their checksums."""
    found = {}
    for path in root.glob("**/step-*/manifest.json"):
        if not (path.parent / ".removing").exists() and (text := path.read_text()).endswith("}\n"):
            content = json.loads(text)
            if all((path.parent / file).exists() for file in content["files"]):
                found[content["checksum"]] = content
    return found


def best_saved(found):
    bests = [(each["name"], each["state"]["best"].get(chains.LOSS.name)) for each in found]
    return min(
        (best["value"] for name, best in bests if best and best["checkpoint"] == name), default=99
    )


def lacks_its_best(found):
    bests = filter(None, (each["state"]["best"].get(chains.LOSS.name) for each in found))
    return min((best["value"] for best in bests), default=99) < best_saved(found)


class Trial:
    def __init__(self, root, seed, strangers):
        self.root, self.random, self.strangers = root, Random(seed), strangers
        self.plan = draw_plan(self.random)
        self.folder = root / "machine-0"
        kind = self.random.choice([None, None, "", "local://"])
        self.storage = None if kind is None else f"{kind}{root}/storage"
        self.home = root / "storage" if self.storage else self.folder
        self.placed, self.story = set(), []

    def meddle(self, mishap):
        """Returns what the next start is to go without, if anything."""
        folder, archive, pick = self.home / "checkpoints", self.root / "archive", self.random.choice
        here = sorted(path.parent for path in folder.glob("step-*/random.streams.safetensors"))
        here = [each for each in here if not any(each.glob(".*")) and manifests_of(each)]
        ours = [each for each in here if not manifests_of(each) & self.placed]
        if mishap in ("copy in", "put back") and ours:
            sources = sorted((self.strangers if mishap == "copy in" else archive).glob("step-*"))
            if sources and not (folder / (source := pick(sources)).name).exists():
                shutil.copytree(source, folder / source.name)
                # One that is back while the run still holds it is the run's to delete.
                state = self.state_to_go_on_from(ours)
                is_held = source.name in state.checkpoints or step_of(source.name) >= state.step
                if mishap == "copy in" or not is_held:
                    self.placed |= manifests_of(source)
        elif mishap in ("archive", "move out") and ours:
            if not (archive / (source := pick(ours)).name).exists():
                (shutil.copytree if mishap == "archive" else shutil.move)(
                    source, archive / source.name
                )
        elif mishap == "damage" and ours:
            job.flip_a_byte(pick(sorted(pick(ours).glob("*.safetensors"))))
        elif mishap == "move machine" and self.storage:
            self.folder = self.root / f"machine-{self.random.randrange(3)}"
        elif mishap == "drop a policy":
            return pick(self.plan.members[:-1])
        return "norm" if mishap == "drop an object" else None

    def state_to_go_on_from(self, ours):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ft.read_state(self.storage or self.folder)
        except CheckpointError:  # the latest is lost, and only a resume takes an earlier one
            return Catalog(self.storage or self.folder).manifest(ours[-1].name).state

    def run(self):
        unbroken, said = start(self.root, -1, self.plan, self.root / "unbroken", None)
        shutil.rmtree(self.root / "unbroken")
        if unbroken is None:
            assert "it has had no finite score" in said
            return "never scored"
        mishaps = HARMLESS + HARMFUL if self.random.random() < 0.6 else HARMLESS
        outcome, is_harmed = None, False
        for is_last in (False, False, False, False, True):
            mishap = self.random.choice(mishaps[: -2 if is_last and mishaps != HARMLESS else None])
            without = self.meddle(mishap)
            is_harmed |= mishap in HARMFUL
            before = manifests(self.home)
            kill_at = -1 if is_last else self.random.randint(1, 120)
            outcome, said = start(
                self.root, kill_at, self.plan, self.folder, self.storage, without=without
            )
            self.story.append((mishap, without, kill_at, said))
            self.check_nothing_is_lost(before, manifests(self.home))
            if outcome and without is None:
                break
        if outcome != unbroken:
            # One that was killed as it ended, and had not saved its end, is not trained again.
            assert is_harmed or "would train again" in said
            # A policy that was left out for a while is the user's own change of course.
            assert any(said or mishap == "drop a policy" for mishap, _, _, said in self.story)
            return "told"
        if not is_harmed:
            catalog = Catalog(self.storage or self.folder)
            for name in outcome[0].checkpoints:
                catalog.verify(catalog.manifest(name))
            replayed = history.replay(ft.chain(*self.plan.members), self.folder).state
            assert attrs.evolve(replayed, elapsed=0.0) == outcome[0]
        return "equal"

    def check_nothing_is_lost(self, before, after):
        assert self.placed & before.keys() <= after.keys()
        old, new = (
            [v for key, v in each.items() if key not in self.placed] for each in (before, after)
        )
        kept = [best_saved(new)]
        if lacks_its_best(old):  # then one that never was the best may be the best that is left
            kept += [self.plan.scores[each["state"]["step"]][chains.LOSS.name] for each in new]
        assert any(each <= best_saved(old) for each in kept)
        for name in ("optimizer", "norm"):
            newest = [
                max(
                    (
                        m["state"]["step"]
                        for m in each
                        if m["kind"] == "resumable" and name in m["objects"]
                    ),
                    default=0,
                )
                for each in (old, new)
            ]
            assert newest[0] <= newest[1]


def manifests_of(folder):
    path = folder / "manifest.json"
    return {json.loads(path.read_text())["checksum"]} if path.exists() else set()


def run_trials(root, seeds):
    """Returns how many ended as the unbroken run did, and how many were told why not."""
    warnings.simplefilter("ignore")
    keep = [policies.keep_milestones(ft.every(steps=3)), policies.stop_after(steps=30)]
    train(Plan(keep, [], [{"loss": 2.0}] * chains.STEPS, {}), root / "strangers", None)
    results = Counter()
    for seed in seeds:
        (folder := root / str(seed)).mkdir()
        trial = Trial(folder, seed, root / "strangers/checkpoints")
        try:
            results[trial.run()] += 1
        except BaseException as error:
            error.add_note(
                "\n".join([f"seed {seed}, storage {trial.storage}", *map(str, trial.story)])
            )
            raise
        shutil.rmtree(folder)
    return dict(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(run_trials(Path(scratch), range(args.seed, args.seed + args.trials)))
