import copy
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError, DataError, MetricError
from tests.ranks import run_ranks


def one_weight(inputs=1):
    model = nn.Linear(inputs, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def mean_output(model, batch):
    return model(batch).mean()


def sgd_step(model, loss_fn=mean_output, **options):
    return ft.train_step(model, loss_fn, torch.optim.SGD(model.parameters(), lr=1), **options)


def tokens(values, mask):
    return torch.tensor(values).unsqueeze(1), torch.tensor(mask)


def token_loss(model, batch):
    return (model(batch[0]).squeeze(1) * batch[1]).sum() / batch[1].sum()


def count_tokens(batch):
    return batch[1].sum()


FOUR, ZEROS, MASKED = tokens([4.0], [1]), tokens([0.0] * 3, [1] * 3), tokens([7.0], [0])


def test_token_weighting_gives_the_full_batchs_gradient_despite_a_masked_micro_batch():
    model = one_weight()
    metrics = sgd_step(model, token_loss, count=count_tokens)(
        ft.MicroBatches([FOUR, MASKED, ZEROS])
    )
    assert (metrics["loss"], model.weight.grad) == (1, 1)


def test_a_step_with_nothing_to_count_is_skipped():
    model = one_weight()
    optimizer = torch.optim.AdamW(model.parameters())
    step = ft.train_step(model, token_loss, optimizer, count=count_tokens)
    assert (step(MASKED)["skipped"], model.weight, optimizer.state) == (1, 1, {})


def test_a_masked_micro_batch_is_silent_under_reentrant_checkpointing():
    def loss_fn(model, batch):
        def checkpointed(inputs):
            return checkpoint(model, inputs.clone().requires_grad_(), use_reentrant=True)

        return token_loss(checkpointed, batch)

    step = sgd_step(one_weight(), loss_fn, count=count_tokens)
    assert step(ft.MicroBatches([FOUR, MASKED]))["grad_norm"] == 4


def test_an_uneven_last_group_is_a_whole_update():
    model = one_weight()
    feed, step = ft.Feed([torch.ones(2, 1)] * 3, accumulate=2), sgd_step(model)
    assert [step(feed.at(ft.TrainState(batch=at)))["grad_norm"] for at in (0, 1)] == [1, 1]
    assert model.weight == -1


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0.01, 5))
def test_any_split_equals_a_hand_written_update_on_the_full_batch(sizes, clip):
    def loss_fn(model, batch):
        return model(batch).square().mean(), {"size": {"mean": batch.mean()}}

    torch.manual_seed(0)
    ours, inputs = nn.Linear(3, 2).double(), torch.randn(sum(sizes), 3).double()
    theirs = copy.deepcopy(ours)
    metrics = sgd_step(ours, loss_fn, clip_norm=clip)(ft.MicroBatches(inputs.split(sizes)))
    (loss := loss_fn(theirs, inputs)[0]).backward()
    norm = nn.utils.clip_grad_norm_(theirs.parameters(), clip)
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(
        metrics, {"loss": loss, "size/mean": inputs.mean(), "grad_norm": norm}
    )


def test_clipping_by_value_can_be_limited_to_chosen_parameters():
    model = nn.Linear(2, 1)
    sgd_step(model, clip_value=0.5, clip_parameters=iter([model.weight]))(
        torch.tensor([[3.0, -0.25]])
    )
    assert (model.weight.grad.tolist(), model.bias.grad) == ([[0.5, -0.25]], 1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_hook_sees_unscaled_unclipped_gradients_once_an_update(precision):
    model, seen = one_weight(), []

    def loss_fn(model, batch):
        seen.append((output := model(batch)).dtype)
        return output.float().mean()

    def hook(model):
        seen.append(model.weight.grad.item())

    step = sgd_step(model, loss_fn, precision=precision, clip_norm=0.125, on_gradients=hook)
    metrics = step(ft.MicroBatches([torch.full((2, 1), 0.25)] * 2))
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert (seen, metrics["grad_norm"]) == ([dtype, dtype, 0.25], 0.25)
    assert model.weight.item() == pytest.approx(0.875, abs=1e-5)


@pytest.mark.parametrize("build_late", [False, True])
def test_the_loss_scaler_is_checkpointed_without_being_named(tmp_path, build_late):
    def skips(folder, steps):
        model = one_weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        objects = {"model": model, "optimizer": optimizer}
        chain = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_on_nonfinite())
        step = (
            None if build_late else ft.train_step(model, mean_output, optimizer, precision="fp16")
        )
        with ft.Runner(chain, folder, objects=objects, trackers=[]) as runner:
            state, found = runner.start(), []
            step = step or ft.train_step(model, mean_output, optimizer, precision="fp16")
            for _ in range(steps):
                metrics = step(torch.full((1, 1), 8.0))
                state = runner.step(state, metrics)
                found.append(metrics["skipped"])
        assert state.stopped is None
        return found

    # A gradient of 8 overflows half precision until the scale has come down from 2**16 to 2**12.
    assert skips(tmp_path, 2) + skips(tmp_path, 4) == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("bad", [nan, inf])
def test_a_skipped_update_leaves_weights_buffers_and_optimizer_alone(bad):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    step = ft.train_step(model, mean_output, optimizer, skip_nonfinite=True)
    assert step(torch.tensor([[1.0], [bad]]))["skipped"] == 1
    torch.testing.assert_close(model.state_dict(), before)
    assert not optimizer.state
    assert step(torch.tensor([[1.0], [2.0]]))["skipped"] == 0


def test_a_step_never_reads_a_value_from_the_device():
    # A meta tensor has no values, so any attempt to read one raises.
    model = one_weight().to("meta")
    batch = tuple(each.to("meta") for each in ZEROS)
    step = sgd_step(model, token_loss, count=count_tokens, clip_norm=1, clip_value=1)
    assert [each.is_meta for each in step(ft.MicroBatches([batch, batch])).values()] == [True, True]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_count_of_zero_known_only_to_the_device_silences_nans(device):
    from functrain.training.accumulation import backward_unless_empty

    model = one_weight().to(device)
    for batch in (FOUR, MASKED):
        batch = tuple(each.to(device) for each in batch)
        backward_unless_empty(token_loss(model, batch), count_tokens(batch), model)
    assert model.weight.grad == 4


def test_sparse_gradients_are_measured_and_clipped():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    step = sgd_step(table, lambda table, rows: table(rows).sum(), clip_norm=1)
    assert step(torch.tensor([0, 0, 0, 2, 2, 2, 2]))["grad_norm"] == 5
    assert table.weight.flatten().tolist() == pytest.approx([-0.6, 0, -0.8])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "half"}, ConfigError, "got 'half'"),
        ({"clip_norm": -1}, ConfigError, "got -1"),
        ({"loss_fn": lambda m, x: m(x)}, ConfigError, r"shape \(2, 1\)"),
        ({"loss_fn": lambda m, x: (m(x).mean(), {"each": x})}, MetricError, "'each' has shape"),
        (
            {"loss_fn": lambda m, x: (m(x).mean(), {"loss": 1})},
            MetricError,
            "reports 'loss' itself",
        ),
        ({"count": lambda batch: batch}, DataError, "one number"),
    ],
)
def test_mistakes_are_named_before_any_weight_changes(options, error, message):
    model = one_weight()
    with pytest.raises(error, match=message):
        sgd_step(model, **options)(torch.ones(2, 1))
    assert model.weight == 1


def across_ranks():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp import fully_shard

    rank, results = dist.get_rank(), {}
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", fully_shard)):
        model = wrap(one_weight())
        ft.mean_metrics(model, [torch.ones(1, 1)], lambda model, batch: {"x": model(batch)})
        step = sgd_step(model, token_loss, count=count_tokens)
        results[name] = [each.item() for each in step([FOUR, ZEROS, MASKED][rank]).values()]

    model, exchanges = DistributedDataParallel(one_weight()), []
    model.register_comm_hook(
        None, lambda _, bucket: exchanges.append(1) or allreduce_hook(None, bucket)
    )
    step = sgd_step(model, skip_nonfinite=True)
    skipped = step(ft.MicroBatches([torch.tensor([[nan if rank == 1 else 1.0]])] * 4))["skipped"]
    results["skip"] = skipped, model.module.weight.item(), len(exchanges)

    feed = ft.Feed([torch.tensor([[2.0]]), torch.tensor([[6.0]])], transform=lambda x, _: x * 1)
    results["filler"] = step(feed.at(ft.TrainState()))["grad_norm"].item()
    assert feed.at(ft.TrainState(batch=1)) is None

    def loss_fn(model, batch):
        return mean_output(model, batch), {"a": 1} if rank else {}

    with pytest.raises(MetricError, match="same names on every rank"):
        sgd_step(DistributedDataParallel(one_weight()), loss_fn)(torch.ones(1, 1))
    return results


def test_ranks_weigh_tokens_skip_together_exchange_once_and_ignore_fillers():
    one = pytest.approx([1, 1])
    expected = {"ddp": one, "fsdp": one, "skip": (1, 1, 1), "filler": 4}
    assert run_ranks(across_ranks, 3) == [expected] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clip", [0.5, 4.9, 5.0, 5.1, 5.6, 50.0])
def test_clipping_near_and_far_from_the_limit_equals_torchs_bit_for_bit(dtype, clip):
    ours, theirs = one_weight(2).to(dtype), one_weight(2).to(dtype)
    batch = torch.tensor([[3.0, 4.0]], dtype=dtype)
    sgd_step(ours, clip_norm=clip)(batch)
    mean_output(theirs, batch).backward()
    nn.utils.clip_grad_norm_(theirs.parameters(), clip)
    assert torch.equal(ours.weight.grad, theirs.weight.grad)
