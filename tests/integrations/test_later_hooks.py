"""A host's hook that follows a saved step is called once, whatever happens to the run."""

import contextlib
from dataclasses import replace

import lightning
import pytest
import torch
import transformers
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers.trainer_callback import ExportableState

import functrain as ft
from functrain import history, policies
from functrain.integrations.ignite import PolicyHandler
from tests.integrations.hosts import CrashError, on_disk
from tests.integrations.programs import HOSTS, SAMPLES, Module, Program

SCORE = ft.Monitor("eval_loss", mode="min")
BY_STEPS = policies.keep_latest(ft.every(steps=2))
BY_EPOCHS = policies.keep_latest(ft.every(epochs=1))
EVALUATE = policies.evaluate(ft.every(epochs=1))
CHAINS = {
    "saved by steps": (BY_STEPS, policies.keep_top_k(SCORE)),
    "evaluated by the policy": (
        policies.keep_latest(ft.every(steps=2) | ft.every(epochs=1)),
        EVALUATE,
    ),
}


class Diary:
    """The hooks that were called, each with the program's step. It fails once where it is told."""

    def __init__(self, program, fails_in=None):
        self.program, self.fails_in, self.entries = program, fails_in, []

    def note(self, hook):
        entry = f"{hook} {self.program.embedding.state.step}"
        if entry == self.fails_in:
            raise CrashError(entry)
        self.entries.append(entry)

    def state_dict(self):
        return {"entries": list(self.entries)}

    def load_state_dict(self, saved):
        self.entries = list(saved["entries"])


def plateau(optimizer):
    """Each score is bad but the first, so the rate counts this scheduler's steps."""
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs")


class Noting(Module):
    def __init__(self, program):
        super().__init__(program)
        self.losses = []

    def training_step(self, batch):
        self.losses.append(loss := super().training_step(batch))
        return loss

    def validation_step(self, batch):
        self.program.diary.note("evaluation")
        self.log(SCORE.name, self.net(**batch)["loss"], batch_size=1)

    def on_train_batch_end(self, *arguments):
        self.program.diary.note("step")

    def on_train_epoch_end(self):
        if self.program.needs_memory:
            torch.stack(self.losses)  # as Lightning's manual has it, which fails with no batch
        self.log("epochs", float(self.current_epoch))
        self.program.diary.note(f"epoch {self.current_epoch}")

    def configure_optimizers(self):
        optimizer, scheduler = self.program.build_optimizer()
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": SCORE.name}


def for_lightning(program, trainer):
    class Keeper(lightning.Callback):
        state_dict, load_state_dict = program.diary.state_dict, program.diary.load_state_dict

    trainer.callbacks.append(Keeper())


class Keeper(transformers.TrainerCallback, ExportableState):
    entries = property(
        lambda self: self.diary.entries, lambda self, e: setattr(self.diary, "entries", e)
    )

    def state(self):
        return {"args": {}, "attributes": {"entries": self.entries}}

    def on_step_end(self, *arguments, **keywords):
        self.diary.note("step")

    def on_prediction_step(self, *arguments, **keywords):
        self.diary.note("evaluation")

    def on_epoch_end(self, args, state, control, **keywords):
        if state.epoch.is_integer():
            self.diary.note(f"epoch {int(state.epoch) - 1}")


def for_transformers(program, trainer):
    trainer.add_callback(keeper := Keeper())
    keeper.diary = program.diary


def for_ignite(program, engine):
    handler, diary = program.embedding, program.diary

    @engine.on(Events.EPOCH_COMPLETED)
    def validate():
        handler.evaluated(program.options["evaluate"]())

    engine.add_event_handler(Events.ITERATION_COMPLETED, diary.note, "step")
    engine.add_event_handler(Events.EPOCH_STARTED, diary.note, "start")
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: diary.note(f"epoch {engine.state.epoch - 1}")
    )
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: program.plateau.step(1.0))


def start(host, folder, policy, *, steps=10, fails_in=None, needs_memory=False, **accident):
    program = Program(steps=steps, policy=policy, scheduler=plateau, **accident)
    program.diary, program.needs_memory = Diary(program, fails_in), needs_memory
    if host == "lightning":
        validation = DataLoader(SAMPLES[:2], 2)
        program.host_options = {
            "module": Noting,
            "validation": validation,
            "num_sanity_val_steps": 0,
        }
    elif host == "transformers":
        program.host_options = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
    else:

        def evaluate():
            program.diary.note("evaluation")
            return {SCORE.name: 1.0}

        class Stepped(ReduceLROnPlateau):
            def __call__(self):
                """It is callable, so that the update leaves it alone."""

        def scheduler(optimizer):
            program.plateau = Stepped(optimizer, factor=0.5, patience=0)
            return program.plateau

        program.scheduler = scheduler
        program.options = {"evaluate": evaluate, "objects": {"diary": program.diary}}
    program.customise = globals()[f"for_{host}"]
    return program.run(host, folder)


def outcome(program):
    state = program.embedding.state
    return (
        program.diary.entries,
        program.rates[-1],
        program.weights(),
        state.evaluations,
        state.epoch,
    )


@pytest.fixture(scope="module")
def unbroken():
    return {}


ACCIDENTS = {
    "a crash in the next epoch": {"crash_after": 5},
    "a crash in mid-epoch": {"crash_after": 7},
    "a signal in the last batch": {"signal_at": 8},
    "a failed evaluation": {"fails_in": "evaluation 8"},
    "a failed hook": {"fails_in": "epoch 1 8"},
}


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("host", ["lightning", "transformers", "ignite"])
def test_every_hook_is_called_once_and_in_its_order(host, chain, accident, unbroken, tmp_path):
    policy = CHAINS[chain]
    if (host, chain) not in unbroken:
        whole = start(host, tmp_path / "whole", policy)
        assert whole.rates[-1] == [0.25]
        assert {"step 8", "evaluation 8", "epoch 1 8"} <= set(whole.diary.entries)
        unbroken[host, chain] = outcome(whole)
    with contextlib.suppress(CrashError):
        start(host, tmp_path / "parts", policy, **ACCIDENTS[accident])
    resumed = start(host, tmp_path / "parts", policy)
    assert outcome(resumed) == unbroken[host, chain]
    assert history.replay(resumed.chain, tmp_path / "parts").state == resumed.embedding.state


@pytest.mark.parametrize("accident", [{"crash_after": 5}, {"signal_at": 4}, {"steps": 4}])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_hook_that_needs_its_epochs_batches_is_never_left_to_a_resume(chain, accident, tmp_path):
    with contextlib.suppress(CrashError):
        start("lightning", tmp_path, CHAINS[chain], needs_memory=True, **accident)
    resumed = start("lightning", tmp_path, CHAINS[chain], needs_memory=True)
    assert resumed.rates == [[0.5]] * 4 + [[0.25]] * 2


def test_an_epoch_that_a_limit_cut_short_does_not_count_for_lightnings_hooks(tmp_path):
    start("lightning", tmp_path, (BY_EPOCHS, EVALUATE), steps=6)
    entries = start("lightning", tmp_path, (BY_EPOCHS, EVALUATE)).diary.entries
    assert [each for each in entries if "epoch 1" in each] == ["epoch 1 8"]


class Plain(Module):
    configure_optimizers = Noting.configure_optimizers

    def validation_step(self, batch):
        self.log(SCORE.name, 1.0, batch_size=1)


@pytest.mark.parametrize("chain", CHAINS)
def test_lightnings_plateau_scheduler_needs_no_second_checkpoint(chain, tmp_path):
    options = {"module": Plain, "validation": DataLoader(SAMPLES[:2])}
    usual = Program(steps=10, policy=CHAINS[chain], scheduler=plateau, host_options=options)
    with pytest.raises(CrashError):
        replace(usual, crash_after=9).run("lightning", tmp_path)
    assert not any("hooks" in name for name in on_disk(tmp_path))
    assert replace(usual).run("lightning", tmp_path).rates == [[0.25]] * 2


def test_what_lightnings_hooks_set_as_an_epoch_starts_holds_after_a_resume_in_it(tmp_path):
    class Setting(Module):
        def on_train_epoch_start(self):
            self.trainer.accumulate_grad_batches = 2
            self.net.dropout.eval()

    usual = Program(steps=3, host_options={"module": Setting})
    replace(usual, steps=1).run("lightning", tmp_path)
    resumed = replace(usual, steps=2).run("lightning", tmp_path)
    assert (len(resumed.seen), resumed.model.dropout.training) == (2, False)


def test_a_score_from_a_later_handler_of_the_iteration_is_not_lost_in_ignite(tmp_path):
    def attach(program, engine):
        report = program.embedding.evaluated
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(once=2), lambda: report({SCORE.name: 1.0})
        )

    usual = Program(policy=(BY_STEPS, policies.early_stop(SCORE, patience=9)), customise=attach)
    with pytest.raises(CrashError):
        replace(usual, crash_after=3).run("ignite", tmp_path)
    assert replace(usual).run("ignite", tmp_path).embedding.state.best[SCORE.name].step == 2


def test_an_update_that_ignite_makes_across_an_epochs_end_keeps_its_first_half(tmp_path):
    def train(epochs):
        weight = torch.nn.ParameterList([torch.zeros(())])
        optimizer = torch.optim.SGD(weight.parameters(), lr=1.0)

        def step(engine, batch):
            (weight[0] * batch).backward()
            if engine.state.iteration % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            return {"loss": batch, "tokens": ft.Count(10)}

        objects = {"model": weight, "optimizer": optimizer}
        handler = PolicyHandler(BY_EPOCHS, tmp_path, objects=objects, trackers=[])
        handler.attach(engine := Engine(step))
        if path := handler.latest_checkpoint():
            Checkpoint.load_objects(handler.to_save, path)
        engine.run([1.0, 2.0, 4.0], max_epochs=epochs)
        return weight[0].item(), handler.state.counts["tokens"]

    assert [train(1), train(2)] == [(-3, 20), (-14, 60)]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("failing", ["evaluate", "handler"])
def test_finished_work_is_saved_if_what_a_policy_asks_for_fails(host, failing, tmp_path):
    class Notify:
        pass

    def program(fails):
        def call(*arguments):
            calls.append(fails)
            return {SCORE.name: 1 / (not fails)}

        when = ft.every(steps=3)
        asking = (
            policies.evaluate(when) if failing == "evaluate" else policies.request(when, Notify())
        )
        options = {"evaluate": call, "handlers": {Notify: call}}
        return Program(
            steps=3, policy=(policies.keep_latest(ft.every(steps=9)), asking), options=options
        )

    calls = []
    with pytest.raises(ZeroDivisionError):
        program(fails=True).run(host, tmp_path)
    assert on_disk(tmp_path) == ["step-00000003-interrupted"]
    assert (program(fails=False).run(host, tmp_path).seen, calls) == ([], [True, False])


@pytest.mark.parametrize("host", ["lightning", "transformers", "ignite"])
def test_finished_work_is_saved_if_the_hosts_own_evaluation_fails(host, tmp_path):
    policy = policies.keep_latest(ft.every(steps=9)), policies.keep_top_k(SCORE)
    with pytest.raises(CrashError):
        start(host, tmp_path, policy, fails_in="evaluation 4")
    assert on_disk(tmp_path) == ["step-00000004-interrupted"]
    resumed = start(host, tmp_path, policy, steps=5)
    assert (len(resumed.seen), resumed.diary.entries.count("evaluation 4")) == (1, 1)
