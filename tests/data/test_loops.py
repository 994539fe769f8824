"""`runner.batches`, and loops that read feeds by themselves or have none."""

import json
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError, ProgramChanged
from tests.data.starts import files_in, flat, start
from tests.ranks import run_ranks
from tests.stored import runs

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")


def runner_for(folder, *extra, every=10**6, objects=None, accept=(), **limit):
    policy = ft.chain(
        policies.keep_latest(ft.every(steps=every)), policies.stop_after(**limit), *extra
    )
    return ft.Runner(policy, folder, objects=objects, accept=accept, trackers=[])


def rows(size=12, batch=2):
    return DataLoader(range(size), batch, shuffle=True)


def test_the_loop_starts_ends_epochs_and_finishes(tmp_path):
    with runner_for(tmp_path, epochs=2) as runner:
        seen = []
        for state, batch in runner.batches(["a", "b"]):
            seen.append((state.step, state.epoch, batch))
            runner.step(state)
    assert seen == [(0, 0, "a"), (1, 0, "b"), (2, 1, "a"), (3, 1, "b")]
    assert ft.read_state(tmp_path) == runner.state and runner.state.stopped.reason == "finished"
    with runner_for(tmp_path, epochs=2) as runner:
        assert list(runner.batches(["a", "b"])) == []


@pytest.mark.parametrize("steps", [0, 2])
def test_a_body_must_report_one_step_for_each_batch(tmp_path, steps):
    with pytest.raises(ConfigError, match=f"reported {steps} steps for one batch"):  # noqa: SIM117
        with runner_for(tmp_path, epochs=1) as runner:
            for state, _ in runner.batches(rows()):
                for _ in range(steps):
                    state = runner.step(state)


@pytest.mark.parametrize("how", ["break", "break before the step", "finish", "interrupt"])
def test_a_body_may_end_the_loop_and_nothing_is_lost(tmp_path, how):
    seen = []
    with runner_for(tmp_path, epochs=1) as runner:
        for state, batch in runner.batches(rows()):
            if state.step == 2 and how == "break before the step":
                break
            if state.step == 2 and how == "interrupt":
                runner.dispatch(state, ft.Interrupted())
                continue
            seen += batch.tolist()
            if (state := runner.step(state)).step == 2 and how == "break":
                break
            if state.step == 2 and how == "finish":
                runner.finish(state)
    assert len(seen) == 4
    assert sorted(seen + flat(start(tmp_path, rows(), epochs=1))) == list(range(12))


def test_the_loop_is_the_users_own_and_may_evaluate_and_fits_is_not(tmp_path):
    stop = policies.early_stop(ft.Monitor("score", mode="min"), patience=1)
    with runner_for(tmp_path / "own", stop, epochs=1) as runner:
        for state, _ in runner.batches(rows()):
            runner.dispatch(runner.step(state), ft.Evaluated({"score": 1.0}))
    assert runner.state.stopped.reason == "early_stop"
    with (
        pytest.raises(ConfigError, match="monitors"),
        runner_for(tmp_path, stop, epochs=1) as runner,
    ):
        ft.fit(runner, rows(), lambda batch: None)


def read_by_hand(runner, *feeds, before=lambda state: None):
    """Each of `feeds` is a function from the state to a feed. The first ends the epochs."""
    seen = []
    with runner:
        state = runner.start()
        while not state.stopped:
            before(state)
            batches = [feed(state).at(state) for feed in feeds]
            if batches[0] is None:
                state = runner.dispatch(state, ft.EpochEnded())
            else:
                seen.append([each.tolist() for each in batches] + [torch.rand(()).item()])
                state = runner.step(state)
        runner.finish(state)
    return seen


def made_beforehand():
    feed = ft.Feed(rows())
    return lambda state: feed


def made_for_each(key, make=lambda state: rows()):
    feeds = {}

    def feed(state):
        if key(state) not in feeds:
            feeds.clear()
            feeds[key(state)] = ft.Feed(make(state))
        return feeds[key(state)]

    return feed


def two_stages():
    feeds = {"first": ft.Feed(rows(20)), "second": ft.Feed(rows(40))}
    return lambda state: feeds[state.stage]


PROGRAMS = {
    "one": lambda: [made_beforehand()],
    "two": lambda: [made_beforehand(), made_beforehand()],
    "made after the start": lambda: [made_for_each(lambda state: None) for _ in range(2)],
    "made for each step": lambda: [made_for_each(lambda state: state.step)],
    "made for each epoch": lambda: [
        made_for_each(lambda s: s.epoch, lambda s: rows(4 + 2 * s.epoch))
    ],
    "one for each stage": lambda: [two_stages()],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_feeds_that_no_one_has_named_resume_exactly(tmp_path, name):
    def run(folder, **limit):
        torch.manual_seed(0)
        stages = policies.stages(
            {"first": policies.stop_after(steps=5), "second": policies.stop_after(steps=99)}
        )
        runner = runner_for(tmp_path / folder, *[stages] * ("stage" in name), **limit)
        return read_by_hand(runner, *PROGRAMS[name]())

    whole = run("whole", steps=14)
    pieces = [run("cut", steps=steps) for steps in (1, 3, 5)]
    pieces += [] if "stage" in name else [run("cut", epochs=2, steps=13)]
    assert flat([*pieces, run("cut", steps=14)]) == whole
    assert len(whole[0]) == 2 or [step[0] for step in whole] != [step[1] for step in whole]


def test_a_feed_that_no_one_has_named_follows_a_change_or_is_refused(tmp_path):
    def run(loader, **options):
        feed = ft.Feed(loader)
        return flat(e[0] for e in read_by_hand(runner_for(tmp_path, **options), lambda state: feed))

    seen = run(rows(), steps=2) + run(rows(), steps=2) + run(rows(batch=3), steps=3)
    with pytest.raises(ProgramChanged, match="had 12 samples, and has 14"):
        run(rows(14), epochs=1)
    assert sorted(seen + run(rows(batch=1), epochs=1)) == list(range(12))
    run(rows(), steps=10)
    assert sorted(run(rows(14), epochs=2, accept=["data"])) == list(range(14))
    notes = [json.loads(line) for line in (tmp_path / "journal.jsonl").read_text().splitlines()]
    last = [each for each in notes if each.get("record") == "feed"][-1]
    assert (last["step"], last["runs"], last["layout"]["length"]) == (10, [], 14)


def test_the_journal_has_each_starts_seed_and_layout(tmp_path):
    start(tmp_path, ft.Feed(rows(), seed=5, accumulate=2), steps=2)
    start(tmp_path, rows(batch=3), steps=3)
    notes = [json.loads(line) for line in (tmp_path / "journal.jsonl").read_text().splitlines()]
    feeds = [each for each in notes if each.get("record") == "feed"]
    assert [
        (e["layout"]["seed"], e["layout"]["batch_size"], e["size"], e["runs"]) for e in feeds
    ] == [
        (5, 2, 2, []),
        (5, 3, 1, [[4, 2]]),
    ]


class Adjustable(Dataset):
    def __init__(self):
        self.size, self.scale = 6, 1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index * self.scale


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("setting", ["size", "scale"])
def test_a_loop_may_change_its_dataset_for_each_epoch(tmp_path, setting, is_named):
    def run(folder, **limit):
        torch.manual_seed(0)
        feed = ft.Feed(DataLoader(dataset := Adjustable(), 2, shuffle=True))
        runner = runner_for(tmp_path / folder, objects={"feed": feed} if is_named else {}, **limit)
        return read_by_hand(
            runner, lambda s: feed, before=lambda s: setattr(dataset, setting, 6 + 2 * s.epoch)
        )

    stops = {"steps": 2}, {"epochs": 1}, {"steps": 5}, {"epochs": 2}, {"epochs": 3}
    assert flat(run("cut", **stop) for stop in stops) == run("whole", epochs=3)


class SavedSplit(Subset):
    def state_dict(self):
        return {"indices": self.indices}

    def load_state_dict(self, state):
        self.indices = state["indices"]


def test_a_split_that_is_among_the_objects_needs_no_seed(tmp_path):
    def run(first, **limit):
        split = SavedSplit(range(99), list(range(first, first + 8)))
        return flat(start(tmp_path, DataLoader(split, 2, True), objects={"split": split}, **limit))

    assert sorted(run(0, steps=1) + run(50, steps=3) + run(70, epochs=1)) == list(range(8))


class CountsAtTheEnd(IterableDataset):
    passes = 0

    def __iter__(self):
        yield from (10 * self.passes, 10 * self.passes + 1)
        self.passes += 1


def test_a_crash_just_after_an_epochs_end_does_not_lose_that_end(tmp_path):
    with pytest.raises(KeyError), runner_for(tmp_path, every=2, epochs=2) as runner:
        for state, _ in runner.batches(DataLoader(CountsAtTheEnd())):
            runner.step(state, {0: {}, 1: {}}[state.step])
    assert start(tmp_path, DataLoader(CountsAtTheEnd()), epochs=2) == [[10], [11]]


def plain_loop(runner, loader):
    seen = []
    with runner:
        state = runner.start()
        while not state.stopped:
            for batch in loader(state):
                seen.append(int(batch))
                if (state := runner.step(state)).stopped:
                    break
            else:
                state = runner.dispatch(state, ft.EpochEnded())
        runner.finish(state)
    return seen


def from_the_top(state):
    return range(5)


def test_a_plain_loop_is_refused_only_if_it_would_train_on_in_mid_epoch(tmp_path):
    plain_loop(runner_for(tmp_path, epochs=1), from_the_top)
    assert plain_loop(runner_for(tmp_path, steps=7), from_the_top) == [0, 1]
    assert plain_loop(runner_for(tmp_path, steps=7), from_the_top) == []
    files = files_in(tmp_path)
    with pytest.raises(ProgramChanged, match=r"2 steps into epoch 1, and no feed.*runner.batches"):
        plain_loop(runner_for(tmp_path, steps=9), from_the_top)
    with pytest.raises(ProgramChanged, match="with no feed, so this one cannot know"):
        start(tmp_path, rows(), steps=9)
    assert files_in(tmp_path) == files
    skipping = runner_for(tmp_path, epochs=2, accept=["data"])
    assert plain_loop(skipping, lambda state: range(state.batch, 5)) == [2, 3, 4]


def test_a_plain_loop_whose_loader_is_among_the_objects_goes_on(tmp_path):
    def run(**limit):
        loader = StatefulDataLoader(range(5))
        return plain_loop(runner_for(tmp_path, objects={"data": loader}, **limit), lambda s: loader)

    assert run(steps=2, epochs=1) + run(epochs=1) == [0, 1, 2, 3, 4]


def test_a_loop_that_has_dropped_its_feed_is_refused_before_its_first_step_counts(tmp_path):
    start(tmp_path, rows(), steps=2)
    with pytest.raises(ProgramChanged, match="no feed goes on from there"):
        plain_loop(runner_for(tmp_path, steps=9), from_the_top)
    assert len(start(tmp_path, rows(), epochs=1)) == 4


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
@pytest.mark.parametrize("is_driven", [False, True])
def test_a_stored_run_that_saved_no_feed_goes_on_with_seed_0(tmp_path, stored, is_driven):
    folder = shutil.copytree(runs.HERE / stored / "plain", tmp_path / "run")
    warnings.filterwarnings("ignore", ".*checkpoints")  # those with the objects that are left out
    expected = start(tmp_path / "whole", ft.Feed(rows(), seed=0), steps=9)[5:]

    def run(steps):
        options = {"accept": ["objects.*", "schedule"], "steps": steps}
        if is_driven:
            return start(folder, rows(), **options)
        return [step[0] for step in read_by_hand(runner_for(folder, **options), made_beforehand())]

    assert run(5) + run(7) + run(9) == expected


def test_an_adopted_job_goes_on_from_its_steps_in_the_epoch(tmp_path):
    seen = []
    for steps in (103, 105):
        with runner_for(tmp_path, steps=steps) as runner:
            runner.start(at=ft.TrainState(step=102, epoch=20, batch=2))
            for state, batch in runner.batches(list("abcde")):
                seen.append(batch)
                runner.step(state)
    assert seen == ["c", "d", "e"]


def only_one_rank_reads(folder):
    alone, seen = dist.new_group([1]), []
    for steps, batch in ((2, 2), (4, 4)):
        feed = ft.Feed(rows(batch=batch), group=alone) if dist.get_rank() else None
        with runner_for(folder, objects={"model": nn.Identity()}, steps=steps) as runner:
            state = runner.start()
            while not state.stopped:
                seen += feed.at(state).tolist() if feed else []
                state = runner.step(state)
            runner.finish(state)
    return sorted(seen)


def test_a_feed_that_only_some_ranks_read_is_saved_too(tmp_path):
    assert run_ranks(only_one_rank_reads, 2, tmp_path) == [[], list(range(12))]


def test_a_job_that_is_adopted_in_a_shuffled_epoch_is_refused_or_begins_a_new_one(tmp_path):
    def run(loader, folder, **options):
        with runner_for(tmp_path / folder, epochs=2, **options) as runner:
            runner.start(at=ft.TrainState(step=2, batch=2))
            return flat(
                (runner.step(state), batch.tolist())[1] for state, batch in runner.batches(loader)
            )

    with pytest.raises(ConfigError, match="taken over 2 steps into an epoch"):
        run(rows(), "a")
    feed = ft.Feed(rows())
    with pytest.raises(ConfigError, match="taken over 2 steps into an epoch"):
        run(feed, "c", objects={"feed": feed})
    assert sorted(run(rows(), "a", accept=["data"])[:12]) == list(range(12))
    assert run(DataLoader(range(12), 2), "b")[:8] == list(range(4, 12))
