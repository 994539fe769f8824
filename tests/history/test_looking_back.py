"""The batch behind any step, the model just before it, and a way past."""

import itertools
import os
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

import functrain as ft
from functrain import history, policies
from functrain.errors import ConfigError, DataError, InexactResume
from functrain.testing import simulate
from functrain.trackers import Tracker
from tests.history.twisting import SIZE, STEPS, Job, Rows, plain, weights_of
from tests.job import kept
from tests.ranks import Processes, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*no checkpoint to resume from")
PLAIN = Job("rows", False, False, None, None, ())


def check_batches(job, folder, seen, rank=0):
    for step, (batch, _) in seen.items():
        found = ft.batch_at(folder, job.feed(3), step, rank=rank)
        assert plain(found.batch) == batch, (job, step)
        real = batch[: len(batch) - getattr(found.batch, "fillers", 0)]
        rows = [int(row[0]) for each in real for row in each]
        assert found.indices in ([None] if job.kind == "stream" else [rows, []]), (job, step)


def rewound(job, folder, step, size=3):
    fork = ft.rewind(lambda inner: job.run(inner, size), folder, f"{folder}-{step}", to=step)
    state = ft.load_weights(fork, model := nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), "latest")
    assert state.step == step
    return weights_of(model)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.long) for n in range(6, 60))]
)
def test_every_steps_batch_and_weights_are_found_again(tmp_path, seed, request):
    job, seen, folder = Job.drawn(seed), {}, tmp_path / "run"
    for size, _, killed_at in job.starts:
        seen |= job.run(folder, size, killed_at)
    assert sorted(seen) == list(range(1, STEPS + 1))
    before = contents(folder)
    check_batches(job, folder, seen)
    if len(sizes := {size for size, _, _ in job.starts}) == 1:
        for step in range(1, STEPS + 1, 1 if request.node.get_closest_marker("long") else 5):
            assert rewound(job, folder, step, *sizes) == seen[step][1], (job, step)
    assert contents(folder) == before


def take_turn(root, seeds, turn):
    jobs = {seed: Job.drawn(seed, (2, 3, 2)) for seed in seeds}
    return {seed: job.run(root / str(seed), *job.starts[turn][::2]) for seed, job in jobs.items()}


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 40), marks=pytest.mark.long)])
def test_each_ranks_batches_are_found_in_one_process_after_the_ranks_have_changed(tmp_path, seeds):
    turns = [
        run_ranks(take_turn, n, tmp_path, seeds, turn, timeout=900)
        for turn, n in enumerate((2, 3, 2))
    ]
    for seed in seeds:
        steps = {
            step: [rank[seed][step] for rank in turn] for turn in turns for step in turn[0][seed]
        }
        for rank in range(3):
            seen = {step: each[rank] for step, each in steps.items() if rank < len(each)}
            check_batches(Job.drawn(seed, (2, 3, 2)), tmp_path / str(seed), seen, rank)


def rewind_on_ranks(folder):
    seen = PLAIN.run(folder / "run", 3)
    return rewound(PLAIN, folder / "run", 8) == seen[8][1]


def test_ranks_rewind_together(tmp_path):
    assert run_ranks(rewind_on_ranks, 2, tmp_path) == [True, True]


def test_a_rewound_run_is_a_fork_of_its_parent_that_may_change(tmp_path):
    seen = PLAIN.run(tmp_path / "a", 3)
    for _ in range(2):
        rewound(PLAIN, tmp_path / "a", 8)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a-8"]
    fork = history.compare(tmp_path).runs[1]
    assert (fork.parent, fork.forked_at, fork.status) == ("a", 8, "forked")
    skipping = Job("rows", False, False, None, (8, 2), ())
    assert skipping.run(tmp_path / "a-8", 3)[9][0] == seen[11][0]
    assert list(history.read(tmp_path / "a-8").curve("loss")[0]) == list(range(1, STEPS + 1))


def rewind_until_killed(folder):
    def job(inner):
        PLAIN.run(inner, 3, killed_at=8)
        os.kill(os.getpid(), signal.SIGKILL)

    ft.rewind(job, folder / "a", folder / "a-9", to=9)


def test_a_rewind_that_was_killed_goes_on(tmp_path):
    seen, taken = PLAIN.run(tmp_path / "a", 3), []
    (process,) = Processes(rewind_until_killed, 1, tmp_path).members
    process.join()
    assert not (tmp_path / "a-9").exists()
    ft.rewind(
        lambda inner: (taken.extend(kept(inner)), PLAIN.run(inner, 3)),
        tmp_path / "a",
        tmp_path / "a-9",
        to=9,
    )
    assert "step-00000008" in taken and rewound(PLAIN, tmp_path / "a", 9) == seen[9][1]


def test_another_job_is_stopped_at_its_first_difference_and_leaves_nothing(tmp_path):
    PLAIN.run(tmp_path / "a", 3)
    with pytest.raises(InexactResume, match="at step 7 'loss' was"):
        rewound(Job("rows", False, False, None, (6, 1), ()), tmp_path / "a", 9)
    with pytest.raises(ConfigError, match="steps 1 to 18"):
        rewound(PLAIN, tmp_path / "a", 19)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_run_with_no_checkpoints_is_repeated_from_its_start_with_what_it_was_told(tmp_path):
    def job(folder):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters())
        step = ft.train_step(model, lambda model, x: model(x).sum(), optimizer)
        policy = ft.chain(policies.follow_schedule(lambda step: 1.0), policies.stop_after(steps=9))
        with ft.Runner(
            policy, folder, objects={"model": model, "optimizer": optimizer}, trackers=[]
        ) as runner:
            for state, batch in runner.batches([torch.ones(1)]):
                state = runner.step(state, step(batch))
                if folder.name == "a" and state.step in (2, 7):
                    runner.dispatch(state, ft.Told("scale-rate", 0.5))

    job(tmp_path / "a")
    ft.load_weights(
        ft.rewind(job, tmp_path / "a", tmp_path / "b", to=5),
        model := nn.Linear(1, 1, bias=False),
        "latest",
    )
    assert model.weight.item() == -3.5


class Other(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index + 1)


@pytest.mark.parametrize(
    ("loader", "says"),
    [
        (lambda: DataLoader(Rows(), 3), "another order"),
        (lambda: DataLoader(Other(), 3, True), "its samples are others"),
        (lambda: DataLoader(range(9), 3, True), f"its length is 9, and the run's was {SIZE}"),
        (lambda: ft.Feed(DataLoader(Rows(), 3, True), seed=5), "its seed is 5"),
        (lambda: [1, 2], "of another kind"),
        (lambda: DataLoader(Rows(), 3, True, collate_fn=sum), "another batch for step 1"),
    ],
)
def test_a_feed_that_is_not_the_runs_is_an_error(tmp_path, loader, says):
    PLAIN.run(tmp_path, 3)
    with pytest.raises(DataError, match=says):
        ft.batch_at(tmp_path, loader(), 12)


class Noisy(Rows):
    def __init__(self, noise):
        self.noise, self.generator = noise, random.Random(0)

    def __getitem__(self, index):
        return index + (self.generator.random() if self.noise else 0)


@pytest.mark.parametrize(("noise", "then", "now"), [(0, 0, 0), (1, 1, 0), (1, 0, 0), (1, 0, 1)])
def test_a_datasets_own_generator_gives_the_runs_batch_or_an_error(tmp_path, noise, then, now):
    def loader(workers):
        context = "fork" if workers else None
        return DataLoader(Noisy(noise), 2, num_workers=workers, multiprocessing_context=context)

    seen, _ = read_all(tmp_path, loader(then), policies.stop_after(steps=4))
    if noise and not then:
        with pytest.raises(DataError, match="generator of its own, and the run had no workers"):
            ft.batch_at(tmp_path, loader(now), 3)
    else:
        assert ft.batch_at(tmp_path, loader(now), 3).batch.equal(seen[3])


class Rotating(Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.passes += 1
        return iter([(n + self.passes) % 6 for n in range(6)])


def read_all(folder, feed, *chain, **options):
    with ft.Runner(ft.chain(*chain), folder, trackers=[], **options) as runner:
        return {
            runner.step(state).step: batch for state, batch in runner.batches(feed)
        }, runner.state


def test_one_batch_is_loaded_also_where_the_sampler_remembers(tmp_path):
    loads = []

    class Counted(list):
        def __getitem__(self, index):
            loads.append(index)
            return index

    def loader():
        return DataLoader(Counted(range(6)), 2, sampler=Rotating())

    seen, _ = read_all(tmp_path, loader(), policies.stop_after(steps=90))
    loads.clear()
    assert ft.batch_at(tmp_path, loader(), 80).indices == seen[80].tolist() == loads[-2:]
    assert len(loads) <= 2 + 2 + 12  # with the run's first batch, and the samples that are compared


@pytest.mark.parametrize(
    ("after", "steps", "batches"),
    [(0, 1, "bcdab"), (1, 2, "adabc"), (3, 3, "abccd"), (4, 1, "abcdb"), (2, 9, "abdab")],
)
def test_skipped_batches_resume_simulate_and_replay_across_an_epochs_end(
    tmp_path, after, steps, batches
):
    chain, seen = (
        (policies.skip_batches(after=after, steps=steps), policies.keep_latest(ft.every(steps=9))),
        {},
    )
    for last in range(1, 6):
        more, state = read_all(tmp_path, list("abcd"), *chain, policies.stop_after(steps=last))
        seen |= more
    assert "".join(seen.values()) == batches
    policy = ft.chain(*chain, policies.stop_after(steps=5))
    simulated = simulate(policy, steps_per_epoch=4).state
    assert (simulated.epoch, simulated.batch) == (state.epoch, state.batch)
    replayed = history.replay(policy, tmp_path).state
    assert (replayed.epoch, replayed.batch, replayed.skipping) == (state.epoch, state.batch, 0)


def test_a_skip_under_a_ramp_loses_no_other_sample(tmp_path):
    feed = ft.Feed(list(range(99)), accumulate=lambda step: step + 1)
    seen, _ = read_all(
        tmp_path, feed, policies.skip_batches(after=1, steps=2), policies.stop_after(steps=3)
    )
    assert list(seen.values()) == [(0,), (6, 7), (8, 9, 10)]


def test_a_stream_that_can_be_read_once_is_skipped_in(tmp_path):
    feed = ft.Feed(itertools.count(), transform=lambda batch, state: batch)
    seen, _ = read_all(
        tmp_path, feed, policies.skip_batches(after=1, steps=2), policies.stop_after(steps=3)
    )
    assert list(seen.values()) == [0, 3, 4]


def test_a_skip_that_cannot_be_made_is_refused(tmp_path):
    skip, keep = policies.skip_batches(after=2), policies.keep_latest(ft.every(steps=9))
    with (
        pytest.raises(ConfigError, match="reads no feed"),
        ft.Runner(skip, tmp_path / "a", trackers=[]) as runner,
    ):
        runner.step(runner.start())
    read_all(tmp_path / "b", [1], keep, policies.stop_after(steps=3))
    with pytest.raises(ConfigError, match=r"comes too late.*rewind"):
        read_all(tmp_path / "b", [1], keep, skip, policies.stop_after(steps=4))


def skip_where_one_rank_says(limit):
    import torch.distributed as dist

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.module.weight)
    step = ft.train_step(
        model,
        lambda model, x: model(x).sum(),
        torch.optim.SGD(model.parameters(), 0.5),
        skip_if=lambda metrics: dist.get_rank() == 1 and metrics["grad_norm"] > limit,
    )
    found = [step(torch.full((1, 1), each)) for each in (50.0, 1.0)]
    return [{name: float(value) for name, value in each.items()} for each in found], weights_of(
        model
    )


def test_all_ranks_skip_an_update_that_one_objects_to_and_report_it_truly():
    metrics = [
        {"loss": 50, "grad_norm": 50, "skipped": 1},
        {"loss": 1, "grad_norm": 1, "skipped": 0},
    ]
    assert run_ranks(skip_where_one_rank_says, 2, 10) == [(metrics, [0.5])] * 2


def test_the_wait_for_data_is_logged_as_a_share_of_the_time(tmp_path):
    logged = []

    class Listener(Tracker):
        def log(self, values, step):
            logged.append(values)

    policy = ft.chain(policies.log_metrics(ft.every(steps=2)), policies.stop_after(steps=6))
    with ft.Runner(policy, tmp_path, trackers=[Listener()]) as runner:
        for state, _ in runner.batches(DataLoader(Rows(), 3)):
            runner.step(state, {"loss": 1.0})
    shares = [each["throughput/data_wait_fraction"] for each in logged]
    assert len(shares) == 3 and all(0 < share <= 1 for share in shares)
