"""An edit between two starts is refused in every host, and wins once it is accepted."""

import re
from dataclasses import replace

import pytest
import torch
from ignite.handlers import LinearCyclicalScheduler
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning
from torch.optim import lr_scheduler

import functrain as ft
from functrain import errors, policies
from tests.integrations.hosts import CrashError
from tests.integrations.programs import HOSTS, LoadsFirst, Module, Program, files_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")
each_host = pytest.mark.parametrize("host", HOSTS)
CALLS = {
    "lightning": "PolicyCallback",
    "transformers": "PolicyCallback",
    "ignite": "PolicyHandler",
    "accelerate": "Runner",
    "fabric": "FabricPolicy",
}
RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
LATEST = policies.keep_latest(ft.every(steps=2))


def decay(gamma):
    return lambda optimizer: lr_scheduler.ExponentialLR(optimizer, gamma)


def refused_and_accepted(host, folder, before, **edits):
    """The names in the refusal, and the program that has gone on from step 4 to 6 with them."""
    replace(before, steps=4).run(host, folder)
    files = files_in(folder / "checkpoints")
    with pytest.raises(errors.ProgramChanged) as refusal:
        replace(before, **edits).run(host, folder)
    assert files_in(folder / "checkpoints") == files
    call, names = re.search(r"(\w+)\(\.\.\., accept=(.*)\)", str(refusal.value)).groups()
    assert call == CALLS[host]
    options = before.options | {"accept": eval(names)}
    return set(eval(names)), replace(before, options=options, **edits).run(host, folder)


def steps_of(program):
    """How many updates the optimizer's state has seen, for each parameter."""
    state = program.optimizer.state
    return {n: int(state[p]["step"]) for n, p in program.model.named_parameters() if p in state}


@each_host
def test_edited_settings_are_refused_and_then_win_with_the_saved_state(host, tmp_path):
    edits = {"settings": {"lr": 4.0, "weight_decay": 0.125}, "scheduler": decay(0.25)}
    names, after = refused_and_accepted(host, tmp_path, Program(scheduler=decay(0.5)), **edits)
    assert names == {"optimizer.lr", "optimizer.weight_decay", "scheduler.gamma"}
    assert after.rates == [[4 / 16], [4 / 64]]
    assert after.optimizer.param_groups[0]["weight_decay"] == 0.125
    assert set(steps_of(after).values()) == {6}
    assert Program(steps=7, **edits).run(host, tmp_path).rates == [[4 / 256]]


@each_host
def test_another_class_of_optimizer_is_never_given_the_saved_state(host, tmp_path):
    before = Program(scheduler=decay(0.5))
    names, after = refused_and_accepted(host, tmp_path, before, kind=torch.optim.RMSprop)
    assert "optimizer.class" in names
    assert after.rates == [[0.5 / 16], [0.5 / 32]]
    assert set(steps_of(after).values()) == {2}
    assert set(after.optimizer.state[after.model.head.bias]) == {"step", "square_avg"}


@each_host
def test_another_class_of_scheduler_begins_anew(host, tmp_path):
    def other(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

    before = Program(scheduler=decay(0.5))
    names, after = refused_and_accepted(host, tmp_path, before, scheduler=other)
    assert (names, after.rates) == ({"scheduler.class"}, [[0.5], [0.25]])


@pytest.mark.parametrize("host", ["lightning", "ignite", "accelerate"])
@pytest.mark.parametrize(
    ("before", "after", "rates"),
    [(None, decay(0.5), [[0.5], [0.25]]), (decay(0.5), None, [[0.5], [0.5]])],
    ids=["new", "gone"],
)
def test_a_scheduler_that_is_new_or_gone_is_refused(host, before, after, rates, tmp_path):
    names, program = refused_and_accepted(
        host, tmp_path, Program(scheduler=before), scheduler=after
    )
    assert (names, program.rates) == ({"objects.scheduler"}, rates)


@each_host
def test_a_thawed_layer_is_refused_and_then_trains_while_the_rest_keeps_its_state(host, tmp_path):
    before = Program(frozen=("body",), scheduler=decay(0.5))
    names, after = refused_and_accepted(host, tmp_path, before, frozen=())
    assert names == {"model.requires_grad"}
    assert steps_of(after) == {"body.weight": 2, "head.weight": 6, "head.bias": 6}
    assert after.rates == [[0.5 / 16], [0.5 / 32]]


@pytest.mark.parametrize("host", ["lightning", "transformers"])
def test_a_new_group_is_refused_and_then_joins_the_schedulers_course(host, tmp_path):
    def head(model):
        return [{"params": model.head.parameters()}]

    def both(model):
        return [*head(model), {"params": model.body.parameters(), "lr": 2.0}]

    def halving(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    before = Program(groups=head, scheduler=halving)
    names, after = refused_and_accepted(host, tmp_path, before, groups=both)
    assert "optimizer.param_groups" in names
    assert after.rates == [[0.5 / 16, 2 / 16], [0.5 / 32, 2 / 32]]
    assert steps_of(after) == {"body.weight": 2, "head.weight": 6, "head.bias": 6}


@each_host
def test_an_edited_seed_is_refused_and_then_gives_the_streams(host, tmp_path):
    names, _ = refused_and_accepted(host, tmp_path, Program(), seed=1)
    assert (names, torch.initial_seed()) == ({"seed"}, 1)
    assert len(Program(seed=1, steps=7).run(host, tmp_path).rates) == 1


@pytest.mark.parametrize("host", ["accelerate", "lightning"])
def test_a_program_with_no_seed_goes_on(host, tmp_path):
    Program(seed=None, steps=4).run(host, tmp_path)
    assert len(Program(seed=None).run(host, tmp_path).rates) == 2


def test_the_arguments_of_a_trainers_own_optimizer_and_scheduler_are_compared(tmp_path):
    def arguments(**changes):
        usual = {"learning_rate": 0.5, "lr_scheduler_type": "linear", "max_steps": 8}
        return usual | changes

    before = Program(kind=None, host_options=arguments())
    edited = arguments(learning_rate=1.0, weight_decay=0.5, max_steps=16)
    names, after = refused_and_accepted("transformers", tmp_path, before, host_options=edited)
    assert names == {"optimizer.lr", "optimizer.weight_decay", "scheduler.lr_lambda"}
    groups = after.trainer.optimizer.param_groups
    assert [(each["lr"], each["weight_decay"]) for each in groups] == [(0.625, 0.5), (0.625, 0)]
    events = ft.history.read(tmp_path).events()
    assert [each.lr for each in events if isinstance(each, ft.Measured)][4:] == [0.75, 0.6875]


def test_what_a_schedule_overrules_in_a_trainer_may_change(tmp_path):
    usual = Program(kind=None, policy=(LATEST, RATE))
    replace(usual, steps=4, host_options={"lr_scheduler_type": "linear"}).run(
        "transformers", tmp_path
    )
    edited = {"learning_rate": 1.0, "lr_scheduler_type": "cosine", "max_steps": 50}
    assert (
        replace(usual, host_options=edited).run("transformers", tmp_path).embedding.state.step == 6
    )


def test_the_settings_of_one_of_ignites_schedulers_are_compared(tmp_path):
    def cycle(start):
        return lambda optimizer: LinearCyclicalScheduler(optimizer, "lr", start, 0.0, 16)

    before = Program(scheduler=cycle(1.0))
    names, after = refused_and_accepted("ignite", tmp_path, before, scheduler=cycle(2.0))
    assert (names, after.rates) == ({"scheduler.start_value"}, [[1.0], [0.75]])


def add_the_callback_late(program, trainer):
    trainer.remove_callback(program.embedding)
    kind, folder = type(program.embedding), program.embedding.folder
    program.embedding = kind(program.chain, folder, **program.options)
    trainer.add_callback(program.embedding)


@pytest.mark.parametrize(
    ("host", "usual", "edit", "advice"),
    [
        (
            "transformers",
            Program(kind=None, customise=add_the_callback_late),
            {"host_options": {"weight_decay": 0.5}},
            "not to add_callback",
        ),
        (
            "fabric",
            Program(host_options={"host": LoadsFirst}),
            {"settings": {"lr": 1.0}},
            "Call before_loading",
        ),
    ],
)
def test_a_host_that_loads_first_goes_on_only_if_no_edit_can_hide(
    host, usual, edit, advice, tmp_path
):
    replace(usual, steps=2).run(host, tmp_path)
    assert len(replace(usual, steps=4).run(host, tmp_path).seen) == 2
    with pytest.raises(errors.ConfigError, match=f"edit of the program would be ignored.*{advice}"):
        replace(usual, **edit).run(host, tmp_path)


# Rates.


def resumed_at(host, folder, program, *stops):
    """The rates of all updates, and the last start."""
    starts = [replace(program, steps=each).run(host, folder) for each in (*stops, program.steps)]
    return [rates for each in starts for rates in each.rates], starts[-1]


@each_host
def test_layer_decay_as_timm_writes_it_holds_across_a_resume(host, tmp_path):
    def layers(model):
        scales = {model.body: 0.25, model.head: 1.0}
        return [{"params": each.parameters(), "lr_scale": scale} for each, scale in scales.items()]

    rates, _ = resumed_at(host, tmp_path, Program(steps=3, groups=layers, policy=(LATEST, RATE)), 2)
    assert rates == [[n / 256, n / 64] for n in (1, 2, 3)]


@each_host
def test_a_stages_handler_sees_base_rates_each_time_and_may_log(host, tmp_path):
    def enter(effect, state):
        optimizer, embedding = starts[-1].optimizer, starts[-1].embedding
        embedding.log({"entered": 1})
        if effect.name == "full":
            seen.append((optimizer.param_groups[0]["lr"], embedding.state.stage))
            body = starts[-1].model.body.parameters()
            optimizer.add_param_group({"params": body, "lr": optimizer.param_groups[0]["lr"] / 4})

    head = ft.chain(RATE, policies.stop_after(steps=2))
    usual = Program(
        groups=lambda model: model.head.parameters(),
        policy=(LATEST, policies.stages({"head": head, "full": RATE})),
        options={"handlers": {ft.EnterStage: enter}},
    )
    seen, starts = [], []
    for steps in (4, 5):
        starts.append(replace(usual, steps=steps))
        starts[-1].run(host, tmp_path)
    assert seen == [(0.5, "full")] * 2
    assert starts[0].rates[2:] + starts[1].rates == [[n / 64, n / 256] for n in (1, 2, 3)]


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.body, optimizer, initial_denom_lr=4)


class WithBackbone(Module):
    @property
    def backbone(self):
        return self.net.body


def finetuning(make, **fields):
    def add(program, trainer):
        trainer.callbacks.append(make())

    return Program(steps=10, customise=add, host_options={"module": WithBackbone}, **fields)


@pytest.mark.parametrize(
    ("make", "policy", "expected"),
    [
        (Thaw, (LATEST,), [[0.5, 0.125]] * 6),
        (Thaw, (LATEST, RATE), [[n / 64, n / 256] for n in range(5, 11)]),
        (
            lambda: BackboneFinetuning(1, backbone_initial_ratio_lr=0.25),
            (LATEST, RATE),
            [[n / 64, n / (256 if n < 9 else 128)] for n in range(5, 11)],
        ),
    ],
    ids=["no schedule", "a schedule", "a growing ratio"],
)
def test_lightnings_finetuning_keeps_its_ratio_across_resumes(make, policy, expected, tmp_path):
    rates, last = resumed_at("lightning", tmp_path, finetuning(make, policy=policy), 4, 6, 9)
    assert rates[4:] == expected
    assert steps_of(last) == {"body.weight": 6, "head.weight": 10, "head.bias": 10}


def test_an_edit_beside_lightnings_finetuning_is_seen_and_the_added_group_follows(tmp_path):
    usual = finetuning(Thaw, policy=(LATEST, RATE))
    replace(usual, steps=6).run("lightning", tmp_path)
    edited = replace(usual, steps=7, settings={"lr": 1.0, "weight_decay": 0.5})
    with pytest.raises(errors.ProgramChanged, match=r"optimizer.weight_decay +0.25 -> 0.5"):
        edited.run("lightning", tmp_path)
    edited = replace(edited, options={"accept": ["optimizer.weight_decay"]})
    assert edited.run("lightning", tmp_path).rates == [[7 / 64, 7 / 256]]


# The set-up.


@pytest.mark.parametrize("host", ["ignite", "accelerate"])
def test_a_scheduler_that_nothing_saves_is_refused(host, tmp_path):
    class Forgetful(Program):
        def build_optimizer(self):
            optimizer, self.left_out = super().build_optimizer()
            return optimizer, None

    with pytest.raises(errors.ConfigError, match="an unsaved ExponentialLR drives 'optimizer'"):
        Forgetful(scheduler=decay(0.5)).run(host, tmp_path)


def test_one_of_ignites_schedulers_that_nothing_saves_is_refused_after_a_save(tmp_path):
    def attach(program, engine):
        LinearCyclicalScheduler(program.optimizer, "lr", 1.0, 0.0, 16).attach(engine)

    with pytest.raises(errors.ConfigError, match="an unsaved LinearCyclicalScheduler drives"):
        Program(customise=attach).run("ignite", tmp_path)
    assert ft.read_state(tmp_path).step == 2


def test_a_pretrained_model_that_lightning_leaves_in_eval_mode_is_refused(tmp_path):
    class Pretrained(Module):
        def __init__(self, program):
            super().__init__(program)
            self.net.eval()
            self.criterion = torch.nn.MSELoss()

    with pytest.raises(errors.ConfigError, match=r'PolicyCallback\(..., accept=\["eval_mode"\]'):
        Program(host_options={"module": Pretrained}).run("lightning", tmp_path)


@pytest.mark.parametrize("host", ["lightning", "transformers"])
def test_a_monitor_in_a_host_that_never_evaluates_is_refused_before_training(host, tmp_path):
    program = Program(policy=(policies.keep_top_k(ft.Monitor("eval_loss", mode="min")),))
    with pytest.raises(errors.ConfigError, match="nothing asks for an evaluation"):
        program.run(host, tmp_path)
    assert program.seen == []


@each_host
def test_a_requeued_program_is_not_refused_and_ends_as_an_unbroken_one(host, tmp_path):
    usual = Program(steps=10, scheduler=decay(0.5), frozen=("body",))
    whole = replace(usual).run(host, tmp_path / "whole")
    for step in (3, 5):  # with checkpoints in mid-epoch, and at an epoch's last step
        with pytest.raises(CrashError):
            replace(usual, crash_after=step).run(host, tmp_path / "parts")
    replace(usual, signal_at=7).run(host, tmp_path / "parts")
    last = replace(usual).run(host, tmp_path / "parts")
    assert (last.seen, last.rates, last.weights()) == (
        whole.seen[7:],
        whole.rates[7:],
        whole.weights(),
    )
