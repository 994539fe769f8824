"""Counts in real runs, on one process and on gloo ranks."""

import warnings

import attrs
import pytest
import torch
import torch.distributed as dist
from torch import nn

import functrain as ft
from functrain import Count, every, functional, history, policies
from functrain.errors import HistoryError, MetricError
from tests.ranks import run_ranks
from tests.toy import Toy

LOSS = ft.Monitor("val", mode="min")
LENGTHS = [3, 9, 4, 1, 7, 30, 2]  # 56 tokens in an odd number of batches, so one rank has a filler
BATCHES = [{"x": torch.ones(n, 1), "tokens": n} for n in LENGTHS]
BY_TOKENS = ft.chain(
    policies.follow_schedule(lambda tokens: 1 / (1000 + tokens), by="tokens"),
    policies.evaluate(every(tokens=50)),
    policies.keep_top_k(LOSS, k=1),
    policies.keep_latest(every(tokens=70)),
    policies.log_metrics(every(tokens=20)),
    policies.stop_after(tokens=200),
)


class Curves(dict):
    def log(self, values, step):
        for name, value in values.items():
            self.setdefault(name, {})[step] = value


def loss_fn(model, batch):
    return model(batch["x"]).square().mean(), {"tokens": Count(batch["tokens"])}


def build():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model, optimizer


def witnessed(states):
    """The clock differs, and so does the log's window while metrics are still on their way."""

    def witness(state, event):
        if not isinstance(event, ft.Measured):
            slots = {name: each for name, each in state.slots.items() if "log_metrics" not in name}
            states.append(attrs.evolve(state, elapsed=0.0, slots=slots))
        return state, ()

    return ft.chain(BY_TOKENS, witness)


def train(folder, sync_every):
    (model, optimizer), states, curves = build(), [], Curves()
    with ft.Runner(
        witnessed(states),
        folder / str(sync_every),
        objects={"model": model, "optimizer": optimizer},
        evaluate=lambda: {"val": next(model.parameters()).abs().item()},
        trackers=[curves],
        sync_every=sync_every,
    ) as runner:
        final = ft.fit(runner, ft.Feed(BATCHES), ft.train_step(model, loss_fn, optimizer))
    return final, states, {name: each for name, each in curves.items() if "throughput" not in name}


def train_twice(folder):
    return train(folder, 1), train(folder, 10)


@pytest.mark.parametrize(
    ("ranks", "totals"),
    [
        (1, {5: 24, 6: 54, 9: 68, 12: 80, 13: 110, 16: 124, 20: 166, 23: 180, 27: 222}),
        (2, {3: 54, 5: 68, 7: 110, 9: 124, 11: 166, 13: 180, 15: 222}),
    ],
)
def test_the_states_are_the_same_whatever_sync_every_is_and_in_a_replay(tmp_path, ranks, totals):
    results = run_ranks(train_twice, ranks, tmp_path) if ranks > 1 else [train_twice(tmp_path)]
    (eager, states, curves), (lazy, lazy_states, lazy_curves) = results[0]
    assert states == lazy_states == results[-1][1][1]
    assert attrs.evolve(eager, elapsed=0.0) == attrs.evolve(lazy, elapsed=0.0)
    assert curves == lazy_curves and curves["counts/tokens"] == totals
    assert (eager.counts, eager.stopped.message) == ({"tokens": 222}, "reached 200 tokens")
    assert curves["train/lr"][max(totals)] == 1 / (1000 + (192 if ranks == 1 else 185))
    for name, final in (("1", eager), ("10", lazy)):
        replayed = []
        result = history.replay(witnessed(replayed), tmp_path / name)
        assert (result.state, replayed, result.changes) == (final, states, ())


def one_epoch(folder, step, accumulate=1):
    with ft.Runner(policies.stop_after(epochs=1), folder, trackers=[]) as runner:
        return dict(ft.fit(runner, ft.Feed(BATCHES, accumulate=accumulate), step).counts)


def every_kind_of_step(folder):
    rank, (model, optimizer), sgd = dist.get_rank(), build(), functional.sgd()
    alone = [dist.new_group([each]) for each in range(2)][rank]
    bare, ours = model.module, ft.train_step(model, loss_fn, optimizer)
    carry = functional.init(bare, sgd, seed=0)
    pure = functional.train_step(bare, loss_fn, sgd)
    twin = ft.train_step(nn.Linear(1, 1), loss_fn, optimizer, group=alone)

    def own(batch):
        return {"tokens": Count(torch.tensor(batch["tokens"]))}

    def sparse(batch):
        return {"env": {"steps": Count(1)}} if batch["tokens"] in (9, 7) else {}

    def summing(model, batch):
        return loss_fn(model, batch)[0], {"tokens": Count(10, summed=True)}

    found = {
        "ours": one_epoch(folder / "a", ours),
        "accumulated": one_epoch(folder / "b", ours, accumulate=3),
        "pure": one_epoch(folder / "c", lambda batch: pure(carry, batch, 0.1)[1], accumulate=2),
        "own": one_epoch(folder / "d", own),
        "unwrapped": one_epoch(folder / "e", ft.train_step(nn.Linear(1, 1), loss_fn, optimizer)),
        "both": one_epoch(folder / "f", lambda batch: ours(batch) | {"again": own(batch)}),
        "sparse": one_epoch(folder / "g", sparse),
        "summed": one_epoch(folder / "h", ft.train_step(model, summing, optimizer)),
        # As under tensor parallelism, both ranks have the same batch, and it counts once.
        "twins": one_epoch(folder / "i", lambda batch: twin(ft.MicroBatches(BATCHES[:1]))),
    }
    with pytest.raises(MetricError, match=r"'late' first comes at step 2.*Count\(0\)"):
        one_epoch(
            folder / "j", lambda batch: {} if batch["tokens"] in (3, 9) else {"late": Count(1)}
        )
    return found


def test_every_kind_of_step_is_summed_once_over_the_ranks_and_fillers_count_nothing(tmp_path):
    expected = {key: {"tokens": 56} for key in ["ours", "accumulated", "pure", "own", "unwrapped"]}
    expected |= {
        "both": {"tokens": 56, "again/tokens": 56},
        "sparse": {"env/steps": 2},
        "summed": {"tokens": 40},
        "twins": {"tokens": 12},
    }
    assert run_ranks(every_kind_of_step, 2, tmp_path) == [expected] * 2


def report(folder, steps, *members, **options):
    with Toy(folder, policies.keep_latest(every(steps=1)), *members, **options).runner as runner:
        state = runner.start()
        for metrics in steps:
            state = runner.step(state, metrics)
        return state


@pytest.mark.parametrize("sync_every", [1, 10])
def test_one_process_may_begin_to_count_at_any_step(tmp_path, sync_every):
    steps = [{"loss": 1.0}, {"loss": 1.0, "episodes": Count(2)}, {}, {"episodes": Count(True)}]
    assert report(tmp_path, steps, sync_every=sync_every).counts == {"episodes": 3}


def test_a_dispatched_step_keeps_its_counts(tmp_path):
    with Toy(tmp_path).runner as runner:
        state = runner.dispatch(runner.start(), ft.StepEnded(counts={"tokens": 2**60 + 1}))
    assert state.counts == history.read(tmp_path).final_state.counts == {"tokens": 2**60 + 1}


def test_a_unit_that_the_first_step_lacks_fails_there_with_the_names_that_exist(tmp_path):
    with pytest.raises(MetricError, match=r"'tokens'.*It has: token\. Did you mean 'token'"):
        report(tmp_path, [{"token": Count(1)}], policies.stop_after(tokens=9))


def test_a_run_that_had_no_counts_resumes_once_accepted_and_still_replays(tmp_path):
    report(tmp_path, [{"loss": 1.0}] * 2)
    limit = policies.stop_after(tokens=10)
    with pytest.raises(ft.errors.ProgramChanged, match=r"counts.tokens .* is 0 at step 2"):
        report(tmp_path, [], limit)
    state = report(tmp_path, [{"tokens": Count(4)}] * 2, limit, accept=["counts.tokens"])
    assert (state.step, state.counts) == (4, {"tokens": 8})
    with warnings.catch_warnings(action="error"):
        state = report(tmp_path, [{}, {"tokens": Count(4)}], limit)
    assert (state.step, state.counts, state.stopped.reason) == (6, {"tokens": 12}, "finished")
    assert (
        history.replay(ft.chain(policies.keep_latest(every(steps=1)), limit), tmp_path).state
        == state
    )
    with pytest.raises(HistoryError, match=r"'frames'.*It has: tokens"):
        history.replay(policies.stop_after(5, of="frames"), tmp_path)


def test_throughput_is_logged_for_each_count(tmp_path):
    curves, log = Curves(), policies.log_metrics(every(steps=2))
    report(tmp_path, [{"tokens": Count(n)} for n in (1, 5, 10, 30)], log, trackers=[curves])
    tokens, steps = (curves[f"throughput/{unit}_per_second"] for unit in ("tokens", "steps"))
    assert {step: tokens[step] / steps[step] for step in steps} == pytest.approx({2: 3, 4: 20})


def test_a_skipped_update_counts_and_a_count_is_no_mean():
    model, optimizer = build()
    step = ft.train_step(model, loss_fn, optimizer, skip_nonfinite=True)
    metrics = step(ft.MicroBatches([BATCHES[0], {"x": torch.full((1, 1), torch.nan), "tokens": 5}]))
    assert (metrics["skipped"], metrics["tokens"]) == (1.0, Count(8))
    assert step(ft.MicroBatches(BATCHES[:3], fillers=1))["tokens"] == Count(12)


def test_the_rate_finder_and_the_resume_check_take_a_step_with_counts():
    def job(folder):
        model, optimizer = build()
        objects = {"model": model, "optimizer": optimizer}
        policy = ft.chain(policies.keep_latest(every(tokens=9)), policies.stop_after(tokens=20))
        with ft.Runner(policy, folder, objects=objects, trackers=[]) as runner:
            ft.fit(runner, ft.Feed(BATCHES), ft.train_step(model, loss_fn, optimizer))

    ft.check_resume(job)
    model, optimizer = build()
    step, objects = (
        ft.train_step(model, loss_fn, optimizer),
        {"model": model, "optimizer": optimizer},
    )
    assert len(ft.find_lr(ft.Feed(BATCHES), step, objects, end=1e-3, steps=3).losses) == 3
