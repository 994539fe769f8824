import warnings

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import functional, policies, schedules
from functrain.errors import CheckpointError
from tests.checkpoint.programs import (
    EACH,
    assert_resumes_exactly,
    assert_same,
    resume,
    save,
    square,
    train,
    usual,
)


def convolution(memory_format):
    model = nn.Conv2d(3, 2, 2).to(memory_format=memory_format)
    return usual(model, torch.optim.AdamW(model.parameters(), 0.01, fused=True), 2, 3, 4, 4)


def test_channels_last_resumes_exactly_with_a_fused_optimizer(tmp_path):
    assert_resumes_exactly(tmp_path, lambda: convolution(torch.channels_last))


@pytest.mark.parametrize("order", [1, -1])
def test_fused_moments_follow_a_change_of_memory_format(tmp_path, order):
    then, now = [torch.channels_last, torch.contiguous_format][::order]
    saved = train(tmp_path, lambda: convolution(then), 2)
    resume(tmp_path, **(objects := convolution(now)[0]))
    old, new = (o["optimizer"].state[o["model"].weight]["exp_avg"] for o in (saved, objects))
    assert new.equal(old) and new.stride() == objects["model"].weight.stride()


def nadam(dtype):
    model = nn.Linear(4, 4).to(dtype)
    objects, batches, step = usual(model, torch.optim.NAdam(model.parameters(), 0.1), 3, 4)
    return objects, [each.to(dtype) for each in batches], step


def test_float32_state_of_bf16_weights_stays_float32(tmp_path):
    objects = assert_resumes_exactly(tmp_path, lambda: nadam(torch.bfloat16))
    assert objects["optimizer"].state[objects["model"].bias]["mu_product"].dtype == torch.float32


def test_state_follows_a_model_that_resumes_in_another_dtype(tmp_path):
    train(tmp_path, lambda: nadam(torch.float32), 2)
    objects = train(tmp_path, lambda: nadam(torch.float64), 4)
    assert objects["optimizer"].state[objects["model"].bias]["exp_avg"].dtype == torch.float64


def test_find_lr_puts_state_back_in_its_own_tensors():
    objects, batches, step = nadam(torch.bfloat16)
    step(batches[0])
    product = objects["optimizer"].state[objects["model"].bias]["mu_product"]
    value = product.item()
    ft.find_lr(ft.Feed(batches), step, objects, steps=3)
    state = objects["optimizer"].state[objects["model"].bias]
    assert state["mu_product"] is product and product.item() == value


def test_live_state_is_filled_in_place_and_what_it_shared_by_chance_is_parted(tmp_path):
    def build(first, second):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1, bias=False)).parameters())
        optimizer.state[model.weight] = {"a": first, "b": second, "phase": "warm"}
        return {"model": model, "optimizer": optimizer}

    save(tmp_path, **build(torch.ones(1), torch.full((1,), 2.0)))
    resume(tmp_path, **(objects := build(zero := torch.zeros(1), zero)))
    (state,) = objects["optimizer"].state.values()
    assert state == {"a": 1, "b": 2, "phase": "warm"} and state["a"] is zero


def two_layers(order, optimizer):
    def loss(model, batch):
        return square(model["a"], batch) + 100 * square(model["b"], batch)

    layers = {name: nn.Linear(2, 2) for name in "ab"}
    model = nn.ModuleDict({name: layers[name] for name in order})
    return usual(model, optimizer(model), 3, 2, loss=loss)


def adam_by_layer(model):
    rates = {"a": 0.1, "b": 0.02}
    return torch.optim.Adam({"params": v.parameters(), "lr": rates[k]} for k, v in model.items())


@pytest.mark.parametrize(
    "optimizer", [lambda model: torch.optim.Adam(model.named_parameters(), 0.1), adam_by_layer]
)
def test_parameters_and_groups_are_matched_by_name(tmp_path, optimizer):
    whole = train(tmp_path / "whole", lambda: two_layers("ab", optimizer), 6)
    train(tmp_path / "cut", lambda: two_layers("ab", optimizer), 3)
    resumed = train(tmp_path / "cut", lambda: two_layers("ba", optimizer), 6)
    assert_same(resumed["model"], whole["model"])


def test_state_that_goes_by_position_refuses_another_order(tmp_path):
    def build(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order})
        return {"model": model, "optimizer": torch.optim.LBFGS(model.parameters())}

    save(tmp_path, **build("ab"))
    with pytest.raises(CheckpointError, match="in another order"):
        resume(tmp_path, **build("ba"))


def growing(*, has_group=False, frozen=False):
    """A program that adds the first layer to the optimizer before its third step."""
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(not frozen), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1, 0.9)
    objects, batches, step = usual(model, optimizer, 3, 2)
    group = {"params": list(model[0].parameters()), "lr": 0.01}
    if has_group:
        optimizer.add_param_group(group)

    def grow(batch):
        if batch.equal(batches[2]) and len(optimizer.param_groups) == 1:
            model.zero_grad()
            optimizer.add_param_group(group)
        return step(batch)

    return objects, batches, grow


@pytest.mark.parametrize("has_group", [True, False])
def test_a_group_added_during_the_run_resumes_exactly(tmp_path, has_group):
    rate = policies.follow_schedule(lambda step: 0.1 / (step + 1))
    whole = train(tmp_path / "whole", growing, 6, rate)
    train(tmp_path / "cut", growing, 4, rate)
    with warnings.catch_warnings(action="error"):
        resumed = train(tmp_path / "cut", lambda: growing(has_group=has_group), 6, rate)
    assert_same(resumed["model"], whole["model"])


def test_a_missing_group_that_is_frozen_is_refused(tmp_path):
    train(tmp_path, growing, 4)
    with pytest.raises(CheckpointError, match="Unfreeze and add group 1"):
        train(tmp_path, lambda: growing(frozen=True), 6, accept=["model.requires_grad"])


def test_a_rollback_to_before_a_group_was_added_empties_its_state(tmp_path):
    back = policies.request(ft.every(steps=3), ft.Restore("step-00000002"))
    objects = train(tmp_path / "back", growing, 3, back, period=2)
    assert_same(objects["model"], train(tmp_path / "two", growing, 2)["model"])
    assert [group["lr"] for group in objects["optimizer"].param_groups] == [0.1, 0.01]
    assert set(objects["optimizer"].state) == set(objects["model"][1].parameters())


@pytest.mark.parametrize(("lr", "expected"), [(1.0, -3.5), (2.0, -7.25)])
def test_a_holder_keeps_a_rate_that_was_set_once_unless_built_with_another(tmp_path, lr, expected):
    def build(lr):
        model, optimizer = nn.Linear(1, 1, bias=False), functional.sgd()
        nn.init.zeros_(model.weight)
        step = functional.train_step(model, lambda model, x: model(x).mean(), optimizer)
        holder = functional.Holder(model, functional.init(model, optimizer, seed=0), step, lr=lr)
        return holder.objects, [torch.ones(1, 1)], holder.step

    drop = policies.request(ft.every(steps=3).until(steps=3), ft.SetRate(0.125))
    train(tmp_path, lambda: build(1.0), 5, drop)
    assert (
        train(tmp_path, lambda: build(lr), 7, drop, accept=["optimizer.lr"])["model"].state_dict()[
            "weight"
        ]
        == expected
    )


@pytest.mark.parametrize(
    ("rates", "expected"), [([1e-5, 1e-3], 1), ([1e-3, 1e-5], 0), ([1e-3, 1e-1], 0), ([1e-6], 0)]
)
def test_a_group_driven_far_above_its_built_rate_is_refused(tmp_path, rates, expected):
    def build():
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in rates))
        pairs = zip(model, rates, strict=True)
        return usual(
            model, torch.optim.SGD({"params": m.parameters(), "lr": r} for m, r in pairs), 2
        )

    objects, batches, step = build()
    ft.find_lr(ft.Feed(batches), step, objects, steps=3)
    rate = policies.follow_schedule(schedules.constant(value=1e-3))
    if expected:
        with pytest.raises(ft.FunctrainError, match=r"group 1 .* lr=0.001, .* takes it to 0.1,"):
            train(tmp_path, build, 3, rate)
        assert not (tmp_path / "journal.jsonl").exists()
    trained = train(tmp_path, build, 3, rate, accept=["group_rates"] * expected)
    assert trained["optimizer"].param_groups[-1]["lr"] == pytest.approx(1e-3 * rates[-1] / rates[0])


def test_state_that_cannot_be_saved_is_refused_after_the_first_step(tmp_path):
    objects, batches, step = nadam(torch.float32)
    objects["optimizer"].register_step_post_hook(
        lambda optimizer, *_: optimizer.state[objects["model"].bias].update(made=object())
    )
    with ft.Runner(policies.keep_latest(EACH.after(steps=9)), tmp_path, objects=objects) as runner:
        state = runner.start()
        with pytest.raises(CheckpointError, match=r"'optimizer'.*'state.1.made'"):
            runner.step(state, step(batches[0]))
