import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import Checkpoint, LinearCyclicalScheduler

import functrain as ft
from functrain import errors, policies
from functrain.integrations.ignite import PolicyHandler
from tests.checkpoint.programs import EACH, Box
from tests.integrations.hosts import SCORE, Job, Recorder, in_ignite

RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
DATA = [(torch.ones(1, 1), torch.ones(1, 1))] * 5


def attached(policy, folder, *, trainer_options=None, **options):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    engine = create_supervised_trainer(
        model, optimizer, torch.nn.MSELoss(), **trainer_options or {}
    )
    objects = {"model": model, "optimizer": optimizer}
    handler = PolicyHandler(policy, folder, objects=objects, **{"trackers": [], **options})
    handler.attach(engine)
    return engine, handler


def test_ignites_own_accumulation_runs_across_epochs_and_is_counted_so(tmp_path):
    options = {"gradient_accumulation_steps": 2}
    engine, handler = attached(RATE, tmp_path, trainer_options=options)
    seen = []
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(handler.state.step))
    engine.run(DATA, max_epochs=2)
    assert (seen, handler.state.epoch) == ([2, 5], 2)


def test_an_epochs_checkpoint_has_the_evaluation_that_a_later_handler_reports(tmp_path):
    policy = ft.chain(policies.restore_best(SCORE), policies.keep_latest(ft.every(epochs=1)))
    engine, handler = attached(policy, tmp_path)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: handler.evaluated({SCORE.name: 0.5}))
    engine.add_event_handler(Events.ITERATION_STARTED(once=7), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA, max_epochs=2)

    engine, handler = attached(policy, tmp_path)
    Checkpoint.load_objects(handler.to_save, handler.latest_checkpoint())
    engine.run(DATA)
    assert (handler.state.evaluations, handler.state.epoch) == (1, 2)
    assert handler.best_checkpoint().endswith("step-00000005/ignite.pt")


def test_a_checkpoint_is_ignites_own_and_has_the_state_inside(tmp_path):
    job = Job({3: 0.5}, epochs=2)
    policy = ft.chain(policies.evaluate(ft.every(epochs=1)), policies.keep_top_k(SCORE))
    in_ignite(policy, tmp_path, job)
    saved = torch.load(job.embedding.best_checkpoint(), weights_only=True)
    assert (saved["trainer"]["iteration"], saved["functrain"]["state"]["step"]) == (5, 3)
    Checkpoint.load_objects({"model": job.model}, job.embedding.best_checkpoint())
    assert int(job.model.updates) == 3


def test_the_state_also_travels_in_a_checkpoint_handler_of_the_users(tmp_path):
    engine, handler = attached(RATE, tmp_path / "run")
    saver = Checkpoint(handler.to_save, tmp_path / "theirs")
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), saver)
    engine.run(DATA, max_epochs=2)

    engine, handler = attached(RATE, tmp_path / "run")
    Checkpoint.load_objects(handler.to_save, saver.last_checkpoint)
    engine.run(DATA)
    assert (handler.state.step, handler.state.epoch, handler.state.lr) == (10, 2, 11 / 64)


def test_loading_the_engine_without_the_state_is_refused(tmp_path):
    engine, _ = attached(RATE, tmp_path)
    engine.load_state_dict({"iteration": 5, "epoch_length": 5, "max_epochs": 2})
    with pytest.raises(errors.CheckpointError, match=r"load_objects\(handler.to_save"):
        engine.run(DATA)


def test_an_evaluator_on_a_schedule_of_the_users_reports_with_evaluated(tmp_path):
    engine, handler = attached(policies.early_stop(SCORE, patience=1), tmp_path)
    report = Events.EPOCH_COMPLETED
    engine.add_event_handler(report, lambda: handler.evaluated({SCORE.name: 0.5}))
    engine.run(DATA, max_epochs=9)
    assert (handler.state.stopped.reason, engine.state.iteration) == ("early_stop", 10)


def test_the_users_exception_handler_still_decides(tmp_path):
    engine, handler = attached(RATE, tmp_path)
    caught = []
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: 1 / 0)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda _, error: caught.append(type(error)))
    engine.run(DATA, max_epochs=2)
    assert (caught, handler.state.stopped) == ([ZeroDivisionError], None)


def test_terminating_without_completing_still_ends_the_run(tmp_path):
    engine, _ = attached(policies.keep_latest(ft.every(steps=100)), tmp_path)
    stop = Events.ITERATION_COMPLETED(once=3)
    engine.add_event_handler(stop, lambda: engine.terminate(skip_completed=True))
    engine.run(DATA)
    assert ft.read_state(tmp_path).step == 3


def test_a_schedule_and_one_of_ignites_schedulers_together_are_an_error(tmp_path):
    engine, handler = attached(RATE, tmp_path)
    scheduler = LinearCyclicalScheduler(handler.to_save["optimizer"], "lr", 0.5, 0.1, 10)
    engine.add_event_handler(Events.ITERATION_STARTED, scheduler)
    with pytest.raises(errors.EffectError, match=r"0.015625, and something else changed it to 0.5"):
        engine.run(DATA)


def test_an_output_that_is_no_loss_needs_a_transform(tmp_path):
    pair = {"output_transform": lambda x, y, predicted, loss: (predicted, 2.0)}
    policy, recorder = policies.log_metrics(ft.every(steps=5)), Recorder()
    with pytest.raises(errors.MetricError, match="output is a tuple"):
        attached(policy, tmp_path / "one", trainer_options=pair)[0].run(DATA)
    options = {"output_transform": lambda output: output[1], "trackers": [recorder]}
    attached(policy, tmp_path / "two", trainer_options=pair, **options)[0].run(DATA)
    assert recorder.curve("train/loss") == [(5, 2.0)]


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(errors.ConfigError, match="needs the optimizer"):
        PolicyHandler(RATE, tmp_path, objects={"model": torch.nn.Linear(1, 1)})
    engine, handler = attached(policies.check_monitors(), tmp_path)
    with pytest.raises(errors.ConfigError, match="attached already"):
        handler.attach(Engine(lambda engine, batch: None))
    with pytest.raises(errors.EffectError, match="Pass evaluate="):
        engine.run(DATA)


@pytest.mark.parametrize("chain", [(), (policies.keep_latest(EACH),)], ids=["weights", "whole"])
def test_the_best_is_restored_with_its_companions(tmp_path, chain):
    model, normalizer, counter = torch.nn.Linear(1, 1), Box(0.0), Box(0)
    optimizer = torch.optim.SGD(model.parameters())

    def step(engine, batch):
        normalizer.content, counter.content = engine.state.iteration / 2, engine.state.iteration
        optimizer.step()

    policy = ft.chain(policies.evaluate(EACH), policies.restore_best(SCORE), *chain)
    objects = {"model": model, "optimizer": optimizer, "normalizer": normalizer, "n": counter}
    options = {"trackers": [], "evaluate": lambda: {SCORE.name: -counter.content}}
    PolicyHandler(policy, tmp_path, objects=objects, **options).attach(engine := Engine(step))
    engine.run(DATA)
    assert (normalizer.content, counter.content) == (0.5, 5)
