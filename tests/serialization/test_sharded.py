import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import functrain as ft
from functrain import policies
from functrain.errors import DamagedCheckpointError
from tests import job
from tests.checkpoint.programs import save
from tests.ranks import run_ranks

LOSS = ft.Monitor("loss", mode="min")


def build():
    torch.manual_seed(0)
    # Sizes that no number of ranks divides, and a layer so small that some ranks hold none of it.
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    model.register_buffer("constant", torch.tensor([5.0]))
    model.unused = nn.Parameter(torch.ones(5, dtype=torch.float64))
    return model


def train(folder, until, background=False):
    """Every step takes six batches, on any number of ranks, and an epoch's last step takes one."""
    from torch.distributed.fsdp import fully_shard

    model, ranks = build(), dist.get_world_size() if dist.is_initialized() else 1
    if dist.is_initialized():
        fully_shard(model[0])
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    average = ft.WeightAverage(model, decay=0.5)
    inputs = torch.randn(25, 4, dtype=torch.float64)
    batches = list(zip(inputs.split(2), inputs.sum(1).split(2), strict=True))

    def evaluate():
        with average.applied():
            return ft.mean_metrics(model, batches, job.per_sample)

    def interrupt(state, event):
        return state.stop("interrupted", "on purpose") if state.step == until else state, ()

    policy = ft.chain(
        policies.average_weights(ft.every(steps=1)),
        policies.evaluate(ft.every(steps=3)),
        policies.keep_top_k(LOSS),
        policies.keep_latest(ft.every(steps=2)),
        policies.log_statistics(ft.every(steps=4), histograms=True),
        policies.stop_after(steps=8),
        interrupt,
    )
    objects = {"model": model, "optimizer": optimizer, "average": average}
    step = ft.train_step(
        model, lambda *a: job.per_sample(*a)["loss"].mean(), optimizer, clip_norm=1
    )
    options = {"evaluate": evaluate, "background": background, "io_ranks": 1, "trackers": []}
    with ft.Runner(policy, folder, objects=objects, **options) as runner:
        return ft.fit(runner, ft.Feed(batches, accumulate=6 // ranks), step).best["loss"].value


def weights(folder, name="model"):
    model = build()
    ft.load_weights(folder, model, "latest", name=name)
    return torch.cat([each.flatten() for each in model.state_dict().values()])


def two_rank_runs(root):
    train(root / "unbroken", None)
    train(root / "half", 4, background=True)
    if dist.get_rank() == 0:
        shutil.copytree(root / "half", root / "resumed")
    dist.barrier()
    train(root / "resumed", None)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    run_ranks(two_rank_runs, 2, root)
    return root


@pytest.mark.parametrize("name", ["model", "average"])
def test_fsdp_resumes_bit_for_bit_and_matches_one_process(root, tmp_path, name):
    assert torch.equal(weights(root / "resumed", name), weights(root / "unbroken", name))
    assert train(tmp_path, None) == pytest.approx(
        ft.read_state(root / "unbroken").best["loss"].value
    )
    torch.testing.assert_close(weights(tmp_path, name), weights(root / "unbroken", name))


@pytest.mark.parametrize("ranks", [0, 1, 3], ids=["unsharded", "1", "3"])
def test_a_two_rank_checkpoint_resumes_on_another_number(root, tmp_path, ranks):
    folder = shutil.copytree(root / "half", tmp_path / "run")
    run_ranks(train, ranks, folder, None) if ranks else train(folder, None)
    torch.testing.assert_close(weights(folder), weights(root / "unbroken"))


def test_an_unsharded_checkpoint_resumes_under_fsdp(root, tmp_path):
    train(tmp_path, 4)
    run_ranks(train, 2, tmp_path, None)
    torch.testing.assert_close(weights(tmp_path), weights(root / "unbroken"))


def save_without_gathering(folder):
    from torch.distributed.fsdp import fully_shard

    objects = {"model": fully_shard(build())}
    DTensor.full_tensor = DTensor.redistribute = None
    with ft.Runner(policies.keep_latest(ft.every(steps=1)), folder, objects=objects) as runner:
        runner.step(runner.start())


def test_each_rank_writes_its_own_shards_and_they_export_as_one_file(tmp_path):
    run_ranks(save_without_gathering, 2, tmp_path)
    folder = tmp_path / "checkpoints/step-00000001"
    assert load_file(folder / "model.rank-1.safetensors")["0.weight@4,0"].shape == (3, 4)
    ft.export_weights(tmp_path, tmp_path / "whole.safetensors", "latest")
    torch.testing.assert_close(
        load_file(tmp_path / "whole.safetensors"), dict(build().state_dict())
    )
    job.flip_a_byte(folder / "model.rank-1.safetensors")
    with pytest.raises(DamagedCheckpointError, match="rank-1"):
        ft.export_weights(tmp_path, tmp_path / "whole.safetensors", "latest")


def through_columns(root):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 3, bias=False), shard_placement_fn=lambda _: Shard(1))
    ft.load_weights(root / "plain", model, "latest")
    save(root / "columns", model=model)
    return model.weight.to_local().tolist()


def test_weights_load_into_and_out_of_shards_of_columns(tmp_path):
    model, loaded = nn.Linear(4, 3, bias=False), nn.Linear(4, 3, bias=False)
    save(tmp_path / "plain", model=model)
    halves = run_ranks(through_columns, 2, tmp_path)
    assert halves == [half.tolist() for half in model.weight.chunk(2, dim=1)]
    ft.load_weights(tmp_path / "columns", loaded, "latest")
    assert loaded.weight.equal(model.weight)
