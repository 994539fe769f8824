"""`rewind` and `batch_at` on runs that a host has trained."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from attrs import evolve
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import functrain as ft
from functrain import errors, policies
from functrain.integrations.accelerate import Runner
from tests.integrations import hosts
from tests.integrations.hosts import Job, long_unless
from tests.integrations.programs import HOSTS, SAMPLES, Program, files_in
from tests.integrations.test_one_policy import POLICY, RATES, SCORES, check_outcome
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")
EVERY_THIRD = (policies.keep_latest(ft.every(steps=3), n=9),)


def rewound_and_whole(host, root, to, **changes):
    scheduler = partial(ExponentialLR, gamma=0.75)
    usual = Program(steps=10, policy=EVERY_THIRD, scheduler=scheduler, **changes)
    whole, before = replace(usual).run(host, root / "a"), files_in(root / "a")
    fork = ft.rewind(lambda folder: replace(usual).run(host, folder), root / "a", root / "b", to=to)
    assert files_in(root / "a") == before and ft.read_state(fork).step == to
    rest = replace(usual).run(host, fork)
    return (rest.seen, rest.weights()), (whole.seen[to:], whole.weights())


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("to", [long_unless(n == 5, n) for n in (2, 4, 5, 6, 8)])
def test_a_rewound_run_goes_on_with_its_parents_batches_to_its_parents_weights(host, to, tmp_path):
    rewound, whole = rewound_and_whole(host, tmp_path, to)
    assert rewound == whole


@pytest.mark.parametrize("host", hosts.HOSTS)
@pytest.mark.parametrize("to", [long_unless(n == 3, n) for n in (1, 3, 4, 6, 7)])
def test_so_it_does_with_accumulation_evaluations_and_a_schedule(host, to, tmp_path):
    def job(folder):
        return hosts.HOSTS[host](POLICY, folder, Job(SCORES))

    job(tmp_path / "a")
    fork, rest = ft.rewind(job, tmp_path / "a", tmp_path / "b", to=to), Job(SCORES)
    check_outcome(hosts.HOSTS[host](POLICY, fork, rest), rest, fork)
    assert rest.rates == RATES[to:]


def on_two_ranks(root):
    hosts.join_as_a_launcher_would()
    found = {}
    for name, train in hosts.HOSTS.items():
        job = lambda folder, train=train: train(POLICY, folder, Job(SCORES))  # noqa: E731
        job(root / name)
        fork = ft.rewind(job, root / name, root / f"{name}-4", to=4)
        train(POLICY, fork, rest := Job(SCORES))
        found[name] = rest.rates
    return found


@pytest.mark.long
def test_every_host_is_rewound_on_two_ranks(tmp_path):
    expected = dict.fromkeys(hosts.HOSTS, RATES[4:])
    assert run_ranks(on_two_ranks, 2, tmp_path, timeout=400) == [expected] * 2


@pytest.mark.parametrize("host", [long_unless(each == "lightning", each) for each in HOSTS])
def test_a_rewind_by_another_program_is_refused_and_makes_nothing(host, tmp_path):
    def job(folder, factor=1):
        program = Program(policy=EVERY_THIRD)
        program.build()
        program.model.head.register_forward_hook(lambda module, inputs, output: factor * output)
        HOSTS[host](program, folder)

    job(tmp_path / "a")
    with pytest.raises(errors.InexactResume, match="at step 4 'loss' was"):
        ft.rewind(partial(job, factor=2), tmp_path / "a", tmp_path / "b", to=5)
    assert [each.name for each in tmp_path.iterdir()] == ["a"]


def shuffled():
    return ft.Feed(DataLoader(SAMPLES, 2, shuffle=True), seed=0)


@pytest.mark.parametrize("host", ["accelerate", "fabric"])
def test_batch_at_has_the_batches_of_a_host_that_reads_a_feed(host, tmp_path):
    seen = Program(steps=3).run(host, tmp_path).seen + Program(steps=6).run(host, tmp_path).seen
    assert [ft.batch_at(tmp_path, shuffled(), n + 1).indices for n in range(6)] == seen


@pytest.mark.parametrize(
    ("host", "name"),
    [("lightning", "Lightning"), ("ignite", "Ignite"), ("transformers", "the Trainer")],
)
def test_batch_at_refuses_where_the_host_read_its_own_loader(host, name, tmp_path):
    (program := Program(steps=2)).run(host, tmp_path)
    with pytest.raises(errors.HistoryError, match=f"step 1 is not known, since {name} read the"):
        ft.batch_at(tmp_path, program.loader(), 1)


def test_batch_at_refuses_where_lightning_accumulated_the_steps_of_a_feed(tmp_path):
    class Counting:
        def __iter__(self):
            feed = shuffled()
            return (feed.at(evolve(program.embedding.state, batch=n)) for n in range(4))

    program = Program(steps=2, loader=Counting, host_options={"accumulate_grad_batches": 2})
    program.run("lightning", tmp_path)
    with pytest.raises(errors.HistoryError, match="not known"):
        ft.batch_at(tmp_path, shuffled(), 2)


def accumulating(folder, batches_of):
    """The samples of each of two updates, of the batches that this function of a state gives."""
    accelerator, seen = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    with Runner(accelerator, policies.stop_after(steps=2), folder, trackers=[]) as runner:
        state = runner.start()
        while not state.stopped:
            seen.append([])
            for batch in batches_of(state):
                with accelerator.accumulate(model):
                    seen[-1] += batch["x"].tolist()
                state = runner.step(state, {"loss": 1.0})
        runner.finish(state)
    return seen


def test_batch_at_has_the_groups_of_a_feed_that_accumulates_for_accelerate(tmp_path):
    feed = partial(ft.Feed, DataLoader(SAMPLES, 2, shuffle=True), seed=0, accumulate=2)
    seen = accumulating(tmp_path, feed().at)
    assert [ft.batch_at(tmp_path, feed(), n).indices for n in (1, 2)] == seen


def test_batch_at_refuses_where_accelerate_accumulated_the_steps_of_a_feed(tmp_path):
    feed = shuffled()
    accumulating(tmp_path, lambda s: (feed.at(evolve(s, batch=2 * s.batch + n)) for n in (0, 1)))
    with pytest.raises(errors.HistoryError, match="one update of several of a feed's steps"):
        ft.batch_at(tmp_path, shuffled(), 2)
