"""What ranks send each other, and over which groups."""

import math
import os
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import functrain as ft
from functrain.distributed.c10d_private import flattened, timeout_of
from functrain.distributed.channel import neighbours, side_timeout
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import mean_over_ranks
from functrain.errors import RankError
from tests.ranks import LOOPBACK, run_ranks


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8, 100, 1024])
def test_the_tree_has_all_ranks_in_order_and_is_shallow(size):
    def below(rank, parent, depth):
        found, children = neighbours(rank, size)
        assert (found, len(children) <= 2, depth <= math.log2(size)) == (parent, True, True)
        return [rank, *(each for child in children for each in below(child, rank, depth + 1))]

    assert below(0, None, 0) == list(range(size))


@pytest.mark.parametrize(("given", "minutes"), [(10, 30), (1, 1), (30, 30), (120, 120)])
def test_side_groups_wait_as_long_as_gloo_unless_a_timeout_was_chosen(given, minutes):
    assert side_timeout(timedelta(minutes=given)) == timedelta(minutes=minutes)


def agree_on_things(folder):
    ranks = Ranks.of()
    rank = ranks.rank
    assert ranks.gather(bytes(3000 * rank)) == [bytes(3000 * each) for each in range(4)]
    assert ranks.gather_on_main(rank) == ([] if rank else [0, 1, 2, 3])
    assert (ranks.any(rank == 2), ranks.any(False), ranks.max(rank % 3)) == (True, False, 2)
    assert (ranks.same("a"), ranks.same(rank == 2), ranks.sum([rank, 1])) == (True, False, [6, 4])
    assert ranks.all_do(lambda: lambda: rank, at_once=3)() == rank  # which could not be sent
    with pytest.raises(ZeroDivisionError if rank > 1 else RankError, match=r"rank 2 |^division"):
        ranks.all_do(lambda: 1 / (rank < 2))
    with pytest.raises(RankError, match="different places"):
        ranks.any(True) if rank == 2 else ranks.max(1)

    metrics = {"mean": float(rank), "nan": math.nan if rank == 2 else 1.0}
    metrics |= {"equal": 0.1} if rank else {}  # three of which do not sum to 0.3
    metrics |= {"last stage": float(rank)} if rank > 1 else {}
    means = mean_over_ranks(metrics, ranks)
    assert repr(means) == "{'mean': 1.5, 'nan': nan, 'equal': 0.1, 'last stage': 2.5}"

    runner = ft.Runner(ft.chain(), folder, trackers=[], sync_every=9)
    with pytest.raises(RankError, match="different steps"), runner:
        state = runner.step(runner.start())
        runner.finish(runner.step(state) if rank == 2 else state)


def use_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    rank = dist.get_rank()
    assert Ranks.of(mesh["pp"]).gather(rank) == [rank % 2, rank % 2 + 2]
    assert Ranks.of(mesh).gather(rank) == [0, 1, 2, 3]
    assert flattened(mesh).size() == 4, "torch has changed DeviceMesh._flatten"


def use_side_groups():
    rank = dist.get_rank()
    dist.new_group([0, 1])  # so that ranks 1 and 2 are in different numbers of groups
    uneven = dist.new_group([1, 2], timeout=timedelta(seconds=3))
    unreachable = dist.new_group([0, 3])
    if rank in (1, 2):
        assert timeout_of(uneven) == timedelta(seconds=3)
        side = Ranks.of(uneven).for_thread()
        assert side.gather(rank) == [1, 2]
        if rank == 1:
            with pytest.raises(RuntimeError, match="3000ms"):
                side.any(True)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with pytest.raises(RankError, match="Set GLOO_SOCKET_IFNAME"):
            Ranks.of(unreachable).for_thread()
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.barrier()


def in_one_launch(folder):
    agree_on_things(folder)
    use_meshes()
    use_side_groups()
    return dist.get_rank()


def test_ranks_agree_over_any_group_and_side_groups_neither_hang_nor_fail_obscurely(tmp_path):
    assert run_ranks(in_one_launch, 4, tmp_path) == [0, 1, 2, 3]
