"""`simulate` against real runs, with a model, an optimizer and files."""

from contextlib import suppress
from math import nan
from random import Random

import attrs
import pytest
import torch

import functrain as ft
from functrain import every, history, policies, schedules
from functrain.errors import ConfigError, RunFolderError
from functrain.testing import simulate
from tests import chains

LOSS = ft.Monitor("val/loss", mode="min")
EPOCH = 3
RECIPE = ft.chain(
    policies.follow_schedule(schedules.warmup_cosine(peak=0.5, warmup_steps=4, total_steps=40)),
    policies.evaluate(every(epochs=1)),
    policies.keep_top_k(LOSS, k=2, weights_only=True),
    policies.keep_latest(every(steps=5), n=2),
    policies.reduce_on_plateau(LOSS, patience=1, factor=0.5, cooldown=1),
    policies.early_stop(LOSS, patience=4),
    policies.restore_best(LOSS),
    policies.save_on_error(),
    policies.log_metrics(every(steps=4)),
    policies.stop_after(steps=26),
)
RECOVER = policies.recover(every(steps=4), window=4, max_tries=2, rate_factor=0.5)
SCORES = [5, 4, 4.5, 3, 3.5, 3.6, nan, 3.7, 1]


def really(folder, policy, scores, losses, sync_every, events):
    """The loop of `fit`. Rates are read from the optimizer, and names from the folder."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=7.0, momentum=0.9)
    scores, losses, events, rates, seen = iter(scores), iter(losses), dict(events), [], []

    def witness(state, event):
        if event == ft.RunStarted():
            seen.clear()  # a resume may first ask the policy whether it would train on
        seen.append((state, event))
        return state, ()

    def evaluate():
        score = next(scores)
        return score if isinstance(score, dict) else {"val/loss": score}

    runner = ft.Runner(
        ft.chain(policy, witness),
        folder,
        objects={"model": model, "optimizer": optimizer},
        evaluate=evaluate,
        trackers=[],
        sync_every=sync_every,
        accept=["data"],  # it finds its own place in an epoch
    )
    with suppress(ZeroDivisionError), runner:
        state = runner.start()
        while not state.stopped:
            if isinstance(event := events.pop(state.step, None), ft.Failed):
                raise ZeroDivisionError("boom")
            if event:
                state = runner.dispatch(state, event)
            elif state.batch == EPOCH:
                state = runner.dispatch(state, ft.EpochEnded())
            else:
                optimizer.zero_grad()
                model(torch.ones(1)).sum().backward()
                optimizer.step()
                rates.append(optimizer.param_groups[0]["lr"])
                metrics = each if isinstance(each := next(losses), dict) else {"loss": each}
                state = runner.step(state, metrics | {"loss": torch.tensor(metrics["loss"])})
        runner.finish(state)
    names = sorted(path.name for path in folder.glob("checkpoints/*"))
    return seen, rates, names


def agree(folder, policy, scores, losses, *, sync_every=1, events=None, resume=None):
    run = simulate(
        policy,
        scores,
        losses=losses,
        steps_per_epoch=EPOCH,
        seconds_per_step=0,
        sync_every=sync_every,
        events=events,
        resume=resume,
    )
    seen, rates, names = really(folder, policy, scores, losses, sync_every, events or {})
    timeless = [ft.StepEnded() if isinstance(e, ft.StepEnded) else e for _, e in seen]
    assert timeless == run.events
    assert [attrs.evolve(state, elapsed=0.0) for state, _ in seen] == run.states
    assert seen[-1][0].stopped == run.stopped
    assert rates == run.rates
    assert names == sorted(run.checkpoints)
    return run


@pytest.mark.parametrize("sync_every", [1, 2, 10])
def test_they_agree_on_plateaus_a_rollback_and_an_early_stop(tmp_path, sync_every):
    losses = [1.0] * 10 + [nan] + [1.0] * 5 + [64.0] + [1.0] * 9
    run = agree(tmp_path, ft.chain(RECIPE, RECOVER), SCORES, losses, sync_every=sync_every)
    assert (run.state.step, run.stopped.reason) == (24, "early_stop")
    # A NaN that is seen only at step 12 undoes that step too, so its checkpoint is never trusted.
    restored = (8, 12 if sync_every == 1 else 8, 12)
    assert [name[:13] for name in run.restores] == [f"step-{step:08d}" for step in restored]
    assert run.state.schedule.scale == 0.5**5  # three plateaus and two rollbacks


@pytest.mark.parametrize("sync_every", [1, 4])
def test_they_agree_on_a_divergence(tmp_path, sync_every):
    policy = ft.chain(RECIPE, policies.stop_on_nonfinite())
    run = agree(tmp_path, policy, SCORES, [1.0] * 13 + [nan] * 9, sync_every=sync_every)
    assert run.stopped.reason == "diverged"


def test_they_agree_across_interruptions_failures_and_resumes(tmp_path):
    failure, run = ft.Failed.from_exception(ZeroDivisionError("boom")), None
    for events in [{7: ft.Interrupted()}] * 2 + [{13: failure}] * 2 + [{}] * 2:
        run = agree(tmp_path, RECIPE, SCORES, [1.0] * 26, events=events, resume=run)
    assert run.events == [ft.RunStarted(), ft.RunEnded()]
    assert sum("failed" in name for name in run.checkpoints) == 2


def test_they_agree_that_a_run_cannot_go_on_once_its_checkpoints_are_removed(tmp_path):
    policy = ft.chain(RECIPE, policies.remove_checkpoints())
    run = agree(tmp_path, policy, SCORES, [1.0] * 26)
    assert run.checkpoint_steps == [12]
    with pytest.raises(ConfigError, match="removed its checkpoints"):
        simulate(policy, SCORES, resume=run)
    with pytest.raises(RunFolderError, match="remove_checkpoints"):
        really(tmp_path, policy, SCORES, [], 1, {})


@pytest.mark.parametrize("seed", range(8))
def test_they_agree_on_generated_runs(tmp_path, seed):
    random = Random(seed)
    scores = [random.choice([1, 2, 2, 3, 4, nan]) for _ in range(9)]
    losses = random.choices([1.0, 1.25, 64.0, nan], [20, 20, 1, 2], k=26)
    sync_every = random.choice([1, 2, 5])
    assert agree(tmp_path, ft.chain(RECIPE, RECOVER), scores, losses, sync_every=sync_every).stopped


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_the_runner_simulate_and_replay_give_a_random_chain_the_same_states(tmp_path, seed):
    random = Random(seed)
    members, (scores, losses, events) = chains.members(random), chains.results(random)
    sync_every, replayed = random.choice([1, 2, 5]), []

    def witness(state, event):
        replayed.append(attrs.evolve(state, elapsed=0.0))
        return state, ()

    # A trial evaluation uses up a score of the real run's, and none of the simulation's.
    policy = ft.chain(*members)
    has_trial = ft.Evaluate(trial=True) in ft.reduce(policy, ft.TrainState(), ft.RunStarted())[1]
    options = {"steps_per_epoch": EPOCH, "seconds_per_step": 0, "auto_evaluate": False}
    run = simulate(policy, scores, losses=losses, sync_every=sync_every, events=events, **options)
    seen, rates, names = really(
        tmp_path, policy, scores[:has_trial] + scores, losses, sync_every, events
    )
    recording = history.read(tmp_path, event_types=[chains.Tick])
    result = history.replay(ft.chain(policy, witness), recording)
    assert [attrs.evolve(state, elapsed=0.0) for state, _ in seen] == run.states == replayed
    assert result.state == recording.final_state
    assert (rates, names) == (run.rates, sorted(run.checkpoints))
    assert list(result.checkpoints) == run.checkpoints


@pytest.mark.filterwarnings("ignore:ignoring an evaluation")
def test_they_agree_on_an_evaluation_of_weights_that_are_then_rolled_back(tmp_path):
    policy = ft.chain(RECOVER, RECIPE)
    losses, events = [1.0] * 6 + [nan] + [1.0] * 19, {7: ft.Evaluated({"val/loss": 0.0})}
    run = agree(tmp_path, policy, SCORES, losses, sync_every=4, events=events)
    assert run.state.best["val/loss"].value == 3
