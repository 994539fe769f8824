import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn import functional as with_autograd

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import ConfigError, RankError
from functrain.functional.compiler import inductor
from tests.functional.models import (
    assert_close,
    assert_equal,
    assert_matches,
    column,
    cross_entropy,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    train_with_torch,
)
from tests.functional.tokens import MASKED, masked_loss, tokens
from tests.ranks import run_ranks


def uneven_halves(rank, **options):
    model, batches = problem(steps=10)
    mine = slice(0, 3) if rank == 0 else slice(3, None)
    optimizer = fn.chain(fn.clip_by_global_norm(0.5), fn.adamw())
    step, carry = start(model, optimizer=optimizer, **options)
    return run(step, carry, [(x[mine], y[mine]) for x, y in batches], 0.01)


def like_ddp(rank):
    model, batches = problem("convnet", steps=6)
    batches = batches[rank::2]
    carry = run(*start(model), batches, 0.1)
    ddp, optimizer = nn.parallel.DistributedDataParallel(model), optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(ddp, batch).backward()
        optimizer.step()
    return carry, model


def masked(rank):
    step, carry = start(scalar_model(1.0), masked_loss, count=tokens)
    batches = [[column(4), MASKED], [column(0, 0, 0), column(99)]][rank]
    return step(carry, MicroBatches(batches, fillers=rank), 0.25)


def branches(rank):
    model = nn.ModuleList(scalar_model(1.0) for _ in range(3))
    step, carry = start(model, lambda m, x: m[rank](x).mean(), fn.sgd(weight_decay=0.5))
    return step(carry, column(2), 1.0)[0]


def draws(rank):
    seen = []

    def loss_fn(model, x):
        seen.append(torch.rand(()).item())
        return mean_output(model, x)

    run(*start(scalar_model(), loss_fn), [column(1)], 0.1)
    return seen[0]


def nan_on_one(rank):
    step, carry = start(scalar_model(), mean_output)
    return step(carry, column(torch.nan if rank else 1), 0.1)[1]["loss"]


def alone(rank):
    groups = [dist.new_group([each]) for each in range(2)]
    return run(*start(scalar_model(), mean_output, group=groups[rank]), [column(rank + 1)], 1.0)


def refusals(rank):
    with pytest.raises(RankError) as different:
        run(*start(scalar_model(rank), mean_output), [column(1)], 0.1)
    with pytest.raises(ConfigError) as differentiable:
        run(*start(scalar_model(), mean_output, differentiable=True), [column(1)], 0.1)
    return str(different.value), str(differentiable.value)


def contrastive(model, x):
    """Gathers, with a gradient and without, reduces in place, and leaves one result unused."""
    own, rank = model(x), dist.get_rank()
    others = [torch.zeros_like(own) for _ in range(2)]
    dist.all_gather(others, own.detach())
    others[rank] = own
    with_gradients = torch.cat(with_autograd.all_gather(own))
    largest, first = own.detach().abs().amax(0), x.mean()
    work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
    dist.reduce(first, 0)
    work.wait()
    scores = (own / largest) @ (torch.cat(others) + with_gradients.sin()).T
    return scores.logsumexp(1).mean() * (1 if rank else first)


def collectives(rank, sizes=(3, 3, 3)):
    torch.manual_seed(0)
    model, batches = nn.Linear(4, 4).double(), torch.randn(2, 9, 4).double()[rank].split(sizes)
    return [run(*start(model, contrastive, compile=c), batches, 0.1) for c in (False, True)]


def with_every_collective(model, x):
    own = model(x).mean(0)
    mine, is_first = own.detach(), dist.get_rank() == 0
    summed, sent, joined, half, swapped, dealt = (
        each.clone() for each in (mine, mine, mine.repeat(2), mine[:2], mine, mine)
    )
    gathered = [torch.zeros_like(mine) for _ in range(2)]
    dist.all_reduce(summed)
    dist.broadcast(sent, 1)
    dist.all_gather_into_tensor(joined, mine)
    dist.reduce_scatter_tensor(half, mine)
    dist.all_to_all_single(swapped, mine)
    dist.gather(mine, gathered if is_first else None, 0)
    dist.scatter(dealt, [mine * 2, mine * 3] if is_first else None, 0)
    dist.barrier()
    dist.monitored_barrier()
    results = torch.cat([summed, sent, joined, half, swapped, dealt, *gathered])
    return own.square().sum() * results.cumsum(0).sin().mean()


def tracing_alone(rank):
    """Only the second rank's batch changes its shape."""
    torch.manual_seed(0)
    model, rows = nn.Linear(4, 4).double(), torch.randn(2, 9, 4).double()[rank]
    batches = rows.split((2, 3, 4) if rank else 3)
    steps = (start(model, with_every_collective, compile=c) for c in (False, True))
    return [run(*step, batches, 0.1) for step in steps]


@pytest.mark.long
def test_collectives_in_a_loss_are_the_same_under_inductor():
    for eager, compiled in run_ranks(collectives_here, 2, timeout=600):
        assert_close(compiled, eager)


def collectives_here():
    return collectives(dist.get_rank(), (2, 3, 4))


def every_scenario():
    rank = dist.get_rank()
    scenarios = [uneven_halves, like_ddp, masked, branches, draws, nan_on_one, alone, refusals]
    results = {scenario.__name__: scenario(rank) for scenario in scenarios}
    results["mesh"] = uneven_halves(rank, group=init_device_mesh("cpu", (2,)))
    results["stacked"] = fn.unstack(uneven_halves(rank, members=2))[1]
    inductor._compile = lambda module, *_: module.forward  # Traced, without the slow part.
    results["compiled"] = uneven_halves(rank, compile=True)
    results["collectives"] = collectives(rank)
    results["tracing_alone"] = tracing_alone(rank)
    return results


@pytest.fixture(scope="module")
def results():
    """By scenario, then by rank. One pair of processes runs them all."""
    first, second = run_ranks(every_scenario, 2, timeout=300)
    return {name: (first[name], second[name]) for name in first}


@pytest.mark.parametrize("name", ["uneven_halves", "mesh", "stacked", "compiled"])
def test_ranks_with_uneven_shares_take_the_whole_batchs_steps(results, name):
    model, batches = problem(steps=10)
    expected = train_with_torch(
        model,
        lambda model: optim.AdamW(model.parameters()),
        batches,
        0.01,
        before=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    )
    assert_matches(results[name][0], expected)
    assert_equal(*results[name])


def test_both_ranks_hold_the_weights_and_statistics_of_ddps_first_rank(results):
    (first, ddp), (second, _) = results["like_ddp"]
    assert_matches(first, ddp)
    assert_equal(first, second)


def test_tokens_weigh_the_same_on_any_rank_and_fillers_nothing(results):
    for carry, metrics in results["masked"]:
        assert (metrics["loss"].item(), carry.params["weight"].item()) == (1.0, 0.75)


def test_a_branch_is_updated_if_any_rank_used_it(results):
    for carry in results["branches"]:
        assert [param.item() for param in carry.params.values()] == [-0.5, -0.5, 1]


@pytest.mark.parametrize("name", ["collectives", "tracing_alone"])
def test_a_traced_loss_may_make_collectives(results, name):
    for eager, compiled in results[name]:
        assert_close(compiled, eager)


def test_each_rank_has_its_own_random_stream(results):
    assert len(set(results["draws"])) == 2


def test_a_nan_on_one_rank_shows_on_both(results):
    assert all(loss.isnan() for loss in results["nan_on_one"])


def test_only_the_ranks_of_the_group_share_their_gradients(results):
    assert_close([carry.params["weight"] for carry in results["alone"]], [column(-1), column(-2)])


def test_ranks_that_start_apart_or_differentiate_together_are_refused(results):
    for different, differentiable in results["refusals"]:
        assert "different weights, such as 'weight'" in different
        assert "cannot flow through the mean over ranks" in differentiable
