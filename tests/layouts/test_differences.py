"""Ranks that are no copies of each other are never mixed up, and what cannot work is refused."""

import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies
from functrain.checkpoint.catalog import Catalog
from functrain.cli import main
from functrain.errors import CheckpointError, ConfigError, DataError
from functrain.tensors import torch_private
from tests.ranks import run_ranks


def run(folder, steps, step=lambda batch: {"loss": 0.0}, feed=None, **objects):
    policy = ft.chain(
        policies.keep_latest(ft.every(steps=1), n=2), policies.stop_after(steps=steps)
    )
    with ft.Runner(policy, folder, objects=objects, trackers=[], accept=["data"]) as runner:
        if feed:
            return ft.fit(runner, feed, step)
        state = runner.start()
        while not state.stopped:
            state = runner.step(state, step(None))
        return runner.finish(state)


def stage(value, mesh=None, key="0"):
    model = nn.ModuleDict({key: nn.Linear(4, 4, bias=False)})
    nn.init.constant_(model[key].weight, value)
    if mesh is not None:
        fully_shard(model[key], mesh=mesh)
    return model


def value_of(model):
    weight = next(model.parameters())
    return (weight.to_local() if isinstance(weight, DTensor) else weight).mean().item()


def same_names(root):
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    for label, over in (("sharded", mesh["dp"]), ("plain", None)):
        run(root / label, 1, model=stage(rank // 2 + 1, over))
        resumed, loaded = stage(0, over), stage(0, over)
        run(root / label, 1, model=resumed)
        ft.load_weights(root / label, loaded, "latest")
        assert value_of(resumed) == value_of(loaded) == rank // 2 + 1
    with pytest.raises(CheckpointError, match="would be mixed up"):
        run(root / "sharded", 2, model=stage(0, mesh["pp"]))

    # Replicas of a shard that have drifted apart, and weights that differ in one element.
    drifted, table = stage(0, mesh), nn.Embedding.from_pretrained(torch.zeros(50_000, 8))
    next(drifted.parameters()).detach().to_local().fill_(rank)
    table.weight[777, 3] = rank
    run(root / "drift", 1, model=drifted, table=table)
    drifted, table = stage(9, mesh), nn.Embedding.from_pretrained(torch.ones(50_000, 8))
    run(root / "drift", 1, model=drifted, table=table)
    assert value_of(drifted) == table.weight.sum() == rank

    frozen = stage(rank, key=f"layer{rank}").requires_grad_(rank == 3)
    run(root / "base", 1, model=ft.trainable(frozen))
    with pytest.raises(ConfigError, match=r"rank 0 has the objects \['stage0'\]"):
        run(root / "names", 1, **{f"stage{rank}": stage(0)})
    verified_by_each(root / "shared", mesh)


def verified_by_each(folder, mesh):
    rank, seen, verify = dist.get_rank(), [], Catalog.verify
    everyone = init_device_mesh("cpu", (4,))
    run(folder, 2, model=stage(1, everyone))
    Catalog.verify = lambda self, found, files: verify(self, found, seen.extend(files) or files)
    run(folder, 2, model=stage(0, everyone))
    assert [file for file in seen if ".rank-" in file] == [f"model.rank-{rank}.safetensors"]
    dist.barrier()
    if rank == 0:
        next(folder.glob("checkpoints/step-00000002*/model.rank-3.*")).write_bytes(b"damaged")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run(folder, 1, model=stage(0, everyone)).step == 1
    assert rank or "model.rank-3.safetensors has 7 bytes" in str(caught[0].message)


def test_stages_with_the_same_names_keep_their_own_weights_and_do_not_export(tmp_path, capsys):
    run_ranks(same_names, 4, tmp_path)
    out = tmp_path / "out.safetensors"
    for label in ("sharded", "plain"):
        refusal = r"ranks 0 and 2 saved different values of '0.weight'.* rank="
        with pytest.raises(CheckpointError, match=refusal):
            ft.export_weights(tmp_path / label, out, "latest")
        with pytest.raises(CheckpointError, match=refusal):
            run(tmp_path / label, 2, model=stage(0))
        assert main(["export", str(tmp_path / label), str(out), "--which=latest", "--rank=3"]) == 0
        assert load_file(out)["0.weight"].equal(torch.full((4, 4), 2.0))
    with pytest.raises(ConfigError, match="rank must be below 4"):
        ft.export_weights(tmp_path / "plain", out, "latest", rank=4)
    files = {path.name for path in tmp_path.glob("plain/checkpoints/*/model*")}
    assert files == {"model.safetensors", "model.own-2.safetensors"}

    whole = nn.ModuleDict({f"layer{n}": stage(n % 3)["0"] for n in range(4)})
    ft.load_weights(tmp_path / "base", whole, "latest")
    assert [value_of(each) for each in whole.values()] == [0, 1, 2, 3]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4))


def update(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)

    def loss(model, batch):
        return model(batch).float().square().mean() / 16, {"rows": ft.Count(len(batch))}

    return ft.train_step(model, loss, optimizer, **options)


def split(mesh, *, by_tokens=False):
    plan = {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = net()
    if by_tokens:
        plan = {"0": parallel.SequenceParallel(), **plan}
        plan["1"] = parallel.ColwiseParallel(input_layouts=Shard(1))
        whole = parallel.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        )
        parallel.parallelize_module(model, mesh, whole)
    return parallel.parallelize_module(model, mesh, plan)


def two_ranks(root):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    batches = list(torch.randn(4, 3, 2, 4, generator=torch.Generator().manual_seed(1)))
    for options in ({"clip_norm": 0.01}, {"clip_value": 0.001}, {"precision": "fp16"}):
        plain = net()
        expected = update(plain, **options)(batches[0])["grad_norm"]
        for by_tokens in (False, True):
            model = split(mesh["tp"], by_tokens=by_tokens)
            found = update(model, **options)(batches[0])["grad_norm"]
            close = {"rtol": 5e-3, "atol": 1e-4} if "precision" in options else {}
            torch.testing.assert_close(found, expected, **close)
            weight = model[0].weight.full_tensor() if by_tokens else model[0].weight
            torch.testing.assert_close(weight, plain[0].weight, **close)

    model = split(mesh["tp"])
    torch.manual_seed(dist.get_rank())  # and yet both need the same order
    feed = ft.Feed(DataLoader(batches, None, shuffle=True), group=mesh["dp"])
    assert run(root / "right", 4, update(model), feed, model=model).counts == {"rows": 12}
    with pytest.raises(DataError, match=r'were given different batches.*group=mesh\["dp"\]'):
        update(model)(batches[dist.get_rank()])
    for label, part in (("tensor", model), ("stage", stage(0, key=str(dist.get_rank())))):
        with pytest.raises(ConfigError, match=r"data_group .* would be dealt different batches"):
            run(root / label, 1, feed=ft.Feed(batches), model=part)
        assert not (root / label / "journal.jsonl").exists()

    meshes = torch_private.fsdp_meshes(fully_shard(split(mesh["tp"]), mesh=mesh["dp"]))
    assert meshes == [mesh["dp"]], "torch has changed FSDP2's state. Update torch_private.py"
    with pytest.raises(ConfigError, match="FSDP1"):
        update(FullyShardedDataParallel(net(), device_id=torch.device("cpu")))
    with pytest.raises(ConfigError, match="DDP around tensor parallelism"):
        update(nn.parallel.DistributedDataParallel(split(mesh["tp"]), device_mesh=mesh["dp"]))
    model = net()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with pytest.raises(CheckpointError, match="'optimizer' is a ZeRO optimizer"):
        run(root / "zero", 1, model=model, optimizer=zero)
    model.register_buffer("sums", DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()]))
    with pytest.raises(CheckpointError, match="partial sums at 'sums'"):
        run(root / "partial", 1, model=model)
    assert first_fsdp(root / "whole", 4).equal(
        (first_fsdp(root / "cut", 2), first_fsdp(root / "cut", 4))[1]
    )


def first_fsdp(folder, steps):
    model = FullyShardedDataParallel(net(), device_id=torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step(batch):
        optimizer.zero_grad()
        model(torch.arange(4.0) ** (dist.get_rank() + 1)).square().mean().backward()
        optimizer.step()

    run(folder, steps, step, model=model, optimizer=optimizer)
    return next(model.parameters()).detach()


def test_tensor_parallel_steps_equal_one_process_and_other_shards_work_or_are_refused(tmp_path):
    run_ranks(two_ranks, 2, tmp_path)
