"""Every layout trains as one process does, resumes exactly, and joins into the plain model."""

import os
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import functrain as ft
from tests.layouts import job
from tests.ranks import Processes, run_ranks

KILLED = ["tp+fsdp", "pp+fsdp"]
# The number of ranks, the layouts, and those that are also resumed in another layout.
CASES = [(4, KILLED, [("pp+fsdp", "tp+fsdp")])]
if os.environ.get("FUNCTRAIN_TEST_ALL_LAYOUTS"):
    CASES += [
        (4, ["hsdp", "ddp-like+tp", "pp+tp"], [("hsdp", "pp+fsdp"), ("pp+tp", "fsdp")]),
        (8, ["pp+tp+fsdp", "hsdp+tp", "pp+hsdp"], [("hsdp+tp", "pp+tp+fsdp")]),
    ]


def per_sample(model, batch):
    return {"top": model(batch[0]).amax((1, 2))}


def run_all(root, layouts, moves):
    warnings.filterwarnings("error", module="functrain")
    found = {}
    for layout in layouts:
        found[layout] = job.train(root / f"{layout}-whole", layout)
        if layout not in KILLED:
            job.train(root / layout, layout, until=2, background=True)
        if dist.get_rank() == 0:
            for _, target in (move for move in moves if move[0] == layout):
                shutil.copytree(root / layout, root / f"{layout} to {target}")
            shutil.copytree(root / layout, root / f"{layout} to one")
        dist.barrier()
        # Another seed shows that nothing is left as it was built.
        found[layout, "resumed"] = job.train(root / layout, layout, seed=1)
        model, _ = job.lay_out(layout, seed=2)
        ft.load_weights(root / layout, model, "latest")
        found[layout, "loaded"] = job.weights(model)
        if "pp" not in layout:
            found[layout, "score"] = ft.mean_metrics(model, job.batches(5), per_sample)
    for source, target in moves:
        found[source, target] = job.train(root / f"{source} to {target}", target, seed=1)
    return found


def kill_at_step_three(root, layout):
    ranks = Processes(job.train, 4, root / layout, layout, job.STEPS, 3)
    for member in ranks.members:
        member.join(240)
    ranks.kill()
    assert ft.read_state(root / layout).step == 2


def joined(found, key):
    return {name: each for rank in found for name, each in rank[key][0].items()}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(("size", "layouts", "moves"), CASES)
def test_a_layout_equals_one_process_and_resumes_exports_and_loads(tmp_path, size, layouts, moves):
    root = tmp_path
    for layout in set(layouts).intersection(KILLED):
        kill_at_step_three(root, layout)
    found = run_ranks(run_all, size, root, layouts, moves, timeout=225 * size)
    weights, logs, state = job.train(root / "alone", None)
    assert state.counts["tokens"] == job.STEPS * 4 * 2 * job.LENGTH
    for layout in layouts:
        assert_close(joined(found, layout), weights)
        for rank in found:
            assert_close(rank[layout][1], logs)
            assert rank[layout][2].counts == state.counts, layout
            torch.testing.assert_close(rank[layout, "resumed"][0], rank[layout][0], rtol=0, atol=0)
            assert all(each.equal(rank[layout][0][k]) for k, each in rank[layout, "loaded"].items())

        plain, exact = job.Transformer(seed=3), joined(found, layout)
        for name, prefix in (("average", "average."), ("model", "")):
            ft.export_weights(root / layout, root / "out.safetensors", "latest", name=name)
            plain.load_state_dict(load_file(root / "out.safetensors"), strict=True)
            assert all(each.equal(exact[prefix + k]) for k, each in plain.state_dict().items())
        loaded = job.Transformer(seed=4)
        ft.load_weights(root / layout, loaded, "latest")
        torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
        if "pp" not in layout:
            score = ft.mean_metrics(plain, job.batches(5), per_sample)
            assert [rank[layout, "score"] for rank in found] == [pytest.approx(score)] * size

        assert_close(job.train(root / f"{layout} to one", None, seed=1)[0], weights)
    for move in moves:
        assert_close(joined(found, move), weights)
