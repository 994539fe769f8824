"""What models do besides computing an output. Each trains as under torch, or is refused by name."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import (
    assert_close,
    assert_equal,
    assert_matches,
    run,
    start,
    train_with_torch,
)

MODES = {"eager": {}, "compiled": {"compile": True}, "stacked": {"members": 2}}
MODES |= {"donating": {"donate": True}, "differentiable": {"differentiable": True}}


class Model(nn.Module):
    def __init__(self, idiom=None, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k = nn.Linear(4, 4).double(), nn.Linear(4, 4).double().requires_grad_(False)
        self.register_buffer("center", torch.zeros(4).double())
        self.register_buffer("unset", None)
        self.idiom = idiom
        vars(self).update(attributes)

    def forward(self, x):
        changed = self.idiom(self, x) if self.idiom else None
        x = x if changed is None else changed
        return self.q(x) - self.k(x) - self.center


def squares(model, x):
    return model(x).square().mean()


def batches(count=3):
    return torch.randn(count, 5, 4, generator=torch.Generator().manual_seed(1)).double().unbind()


def with_sgd(model, loss_fn=squares):
    return train_with_torch(model, lambda m: optim.SGD(m.parameters()), batches(), 0.1, loss_fn)


def first_member(carry):
    return fn.unstack(carry)[0] if carry.key.ndim > 1 else carry


def assigns_data(self, x):
    self.k.weight.data = self.k.weight.data * 0.5 + self.q.weight.data * 0.5


def changes_data(self, x):
    self.k.weight.data.mul_(0.5).add_(self.q.weight.data, alpha=0.5)
    self.k.bias.data[0] += x.mean()


@torch.no_grad()
def changes_in_place(self, x):
    self.k.weight.lerp_(self.q.weight, 0.5)
    self.k.bias[1] = x.mean()


def constrains_a_trained_weight(self, x):
    self.q.weight.data = torch.renorm(self.q.weight.data, 2, 0, 0.3)


def replaces_a_parameter(self, x):
    self.k.weight = nn.Parameter(self.k.weight * 0.5 + x.mean(), requires_grad=False)


def assigns_a_buffers_data(self, x):
    self.center.data = self.center * 0.5 + x.mean(0)


def rounds_straight_through(self, x):
    hidden = self.q(x) + 1
    hidden.data = hidden.data.round()
    return hidden


WRITES = [assigns_data, changes_data, changes_in_place, constrains_a_trained_weight]
WRITES += [replaces_a_parameter, assigns_a_buffers_data, rounds_straight_through]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("idiom", WRITES)
def test_a_write_goes_into_the_new_carry_alone(idiom, mode, traced):
    model = Model(idiom)
    step, first = start(model, squares, **MODES[mode])
    given = model.state_dict(), {} if mode == "donating" else first
    before = copy.deepcopy(given)
    assert_matches(first_member(run(step, first, batches(), 0.1)), with_sgd(model))
    assert_equal(given, before)


@pytest.mark.long
@pytest.mark.parametrize("donate", [False, True])
def test_writes_are_the_same_under_inductor(donate):
    def all_of_them(self, x):
        return [idiom(self, x) for idiom in WRITES if idiom is not replaces_a_parameter][-1]

    model = Model(all_of_them)
    before = copy.deepcopy(model.state_dict())
    carry = run(*start(model, squares, compile=True, donate=donate), batches(), 0.1)
    assert_matches(carry, with_sgd(model))
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("compile", [False, True])
def test_each_micro_batch_sees_the_writes_of_the_one_before(compile, traced):
    model = Model(assigns_data)
    carry = run(*start(model, squares, compile=compile), [MicroBatches(batches())], 0.0)
    assert_close(carry.params["k.weight"], model.k.weight / 8 + model.q.weight * 7 / 8)


def test_a_call_that_writes_changes_nothing():
    model = Model(changes_data)
    carry = fn.init(model, fn.sgd(), seed=0)
    before = copy.deepcopy(carry)
    assert (
        type(fn.call(model, lambda m, x: (m(x), m.k.weight), carry, batches()[0])[1])
        is torch.Tensor
    )
    assert_equal(carry, before)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("idiom", "message"),
    [
        (lambda self, x: self.k.weight[0].mul_(2), "'k.weight' in place"),
        (lambda self, x: setattr(self.k.bias, "data", x[0, :1]), "'k.bias' another shape"),
    ],
)
def test_a_write_that_cannot_be_kept_is_refused(idiom, message, compile, traced):
    with pytest.raises(ConfigError, match=message):
        run(*start(Model(idiom), squares, compile=compile), batches(), 0.1)


def hooked():
    model = Model()
    weight = model.q.weight
    weight.register_hook(lambda grad: grad * (weight.data > 0))
    weight.register_hook(lambda grad: grad + 0.5 * weight.detach())
    model.q.bias.register_hook(lambda grad: grad.index_fill_(0, torch.tensor([0]), 0))
    return model


@pytest.mark.parametrize("mode", MODES)
def test_gradient_hooks_run_in_order_on_the_carrys_weights(mode, traced):
    theirs = hooked()
    sgd = optim.SGD(theirs.parameters(), 0.5)
    for batch in batches():
        sgd.zero_grad()
        squares(theirs, batch).backward()
        sgd.step()
    carry = run(*start(hooked(), squares, **MODES[mode]), batches(), 0.5)
    assert_matches(first_member(carry), theirs)


@pytest.mark.parametrize("compile", [False, True])
def test_a_gradient_hook_may_come_and_go(compile, traced):
    model = Model()
    step, carry = start(model, squares, compile=compile)

    def moves():
        return not step(carry, batches()[0], 0.1)[0].params["q.bias"].equal(model.q.bias)

    assert [moves(), moves()] == [True, True]
    with model.q.bias.register_hook(torch.zeros_like):
        assert not moves()
    assert moves()
    model.q.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ConfigError, match=r"'q\.bias' has a hook for its \.grad"):
        moves()


@pytest.mark.parametrize("mode", ["eager", "compiled", "stacked"])
def test_a_penalty_on_parameters_that_were_listed_beforehand_is_refused(mode, traced):
    model = Model()
    listed = list(model.parameters())
    step, carry = start(model, lambda m, x: squares(m, x) + listed[0].norm(), **MODES[mode])
    with pytest.raises(ConfigError, match=r"'q\.weight' through a reference"):
        step(carry, batches()[0], 0.1)


def counts_calls(self, x):
    self.calls += 1  # with no effect for a long time
    return x * (self.calls > 1000)


def anneals(self, x):
    self.heat *= 0.99999


def starts_once(self, x):
    if not self.started:
        self.q.bias.data, self.started = -x.mean(0), True


def carries_a_hidden_state(self, x):
    hidden = self.q(x) if self.hidden is None else self.q(x) + self.hidden[0].detach()
    self.hidden = (hidden,)
    return hidden


def remembers_the_first_batch(self, x):
    if self.unset is None:
        self.unset = x.mean()
    return x - self.unset


STATE = {
    "calls": (counts_calls, 0),
    "heat": (anneals, 1.0),
    "started": (starts_once, False),
    "hidden": (carries_a_hidden_state, None),
}


@pytest.mark.parametrize("mode", ["eager", "compiled", "stacked", "donating"])
@pytest.mark.parametrize("name", [*STATE, "unset"])
def test_state_in_a_plain_attribute_is_refused_before_a_step_would_miss_it(name, mode, traced):
    idiom, value = STATE.get(name, (remembers_the_first_batch, None))
    step, carry = start(
        Model(idiom, **{name: value} if name in STATE else {}), squares, **MODES[mode]
    )
    carry, _ = step(carry, batches()[0], 0.1)
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"attribute '{name}'.*register_buffer"):
            step(carry, batches()[1], 0.1)
    assert carry.params["q.weight"].isfinite().all()


def caches_a_table(self, x):
    if len(x) > self.rows:
        self.rows, self.table = len(x), torch.arange(len(x))[:, None].double().cos()
    return x * self.table[: len(x)]


def notes_what_it_saw(self, x):
    self.rows, self.noise = x.shape[0], torch.rand(())
    self.table = self.q(x)
    return self.table


@pytest.mark.parametrize("mode", ["eager", "compiled", "stacked"])
@pytest.mark.parametrize("idiom", [caches_a_table, notes_what_it_saw])
def test_a_cache_or_a_note_in_an_attribute_is_let_through(idiom, mode, traced):
    model = Model(idiom, rows=0)
    carry = run(*start(model, squares, **MODES[mode]), batches(), 0.1)
    assert_matches(first_member(carry), with_sgd(model))
    assert model.rows == 0


def branches(self, x):
    return x if self.q(x).sum() > 0 else -x


def test_a_stack_that_vmap_cannot_run_trains_member_by_member():
    model = Model(branches)
    stack = run(*start(model, squares, members=2), batches(), [0.1, 0.0])
    assert_matches(fn.unstack(stack)[0], with_sgd(model))
    assert_matches(fn.unstack(stack)[1], model)


class Blocks(nn.Module):
    def __init__(self, width=4, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, 4 * width), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4 * width, width)
            )
            for _ in range(depth)
        )
        self.recomputes = True

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x


def with_and_without_checkpointing(model, batch):
    for model.recomputes in (True, False):
        yield run(*start(model, squares, compile=True), [batch] * 2, 0.1)


def test_a_traced_checkpoint_recomputes_with_the_same_masks(traced):
    assert_close(*with_and_without_checkpointing(Blocks().double(), batches()[0]))
    assert [each.code.count("aten.tanh.default") for each in traced] == [4, 2]


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item()


@pytest.mark.long
def test_a_compiled_checkpoint_saves_memory_and_changes_no_result():
    model, batch, results, peaks = Blocks(16, 8), torch.randn(4096, 16), [], []
    for model.recomputes in (True, False):
        step, carry = start(model, squares, compile=True)
        results.append(step(carry, batch, 0.1))
        peaks.append(peak_bytes(lambda step=step, carry=carry: step(carry, batch, 0.1)))
    assert_close(*results, 1e-6)
    assert peaks[0] < 0.6 * peaks[1]


def seeds(self, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return x + torch.rand(4)


def packs(self, x):
    return pack_padded_sequence(x[:, None], (x[:1, 0] > 0) + 2).data


@pytest.mark.parametrize(
    ("idiom", "message"),
    [
        (branches, r"branches on a tensor's value.* at .*test_idioms.py:\d+"),
        (seeds, "seeds one of torch's generators"),
        (lambda self, x: x + torch.rand(4, generator=torch.Generator()), "Generator of its own"),
        (packs, "a packed sequence's"),
        (lambda self, x: torch.as_tensor(x.numpy()), r"could not trace this step at .*test_idioms"),
        (lambda self, x: x[:, :3], "could not trace this step.*same reduction dim"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_in_plain_words(idiom, message):
    with pytest.raises(ConfigError, match=message):
        run(*start(Model(idiom), squares, compile=True), batches(), 0.1)


def test_a_batch_that_is_packed_already_is_refused_as_that():
    step, carry = start(nn.GRU(4, 2).double(), lambda m, x: m(x)[1].mean(), compile=True)
    with pytest.raises(ConfigError, match="a packed sequence's"):
        step(carry, nn.utils.rnn.pack_sequence(batches()), 0.1)


def test_a_distribution_and_a_cached_mask_are_traced_and_the_cache_stays_usable(traced):
    mask = functools.cache(lambda size: torch.ones(size, size).double().tril())

    def loss_fn(model, x):
        return -torch.distributions.Normal(model(x) @ mask(4), 1.0).log_prob(x).mean()

    model = Model()
    carry = run(*start(model, loss_fn, compile=True), batches(), 0.1)
    assert_matches(carry, with_sgd(model, loss_fn))


def test_an_error_of_the_users_own_comes_through_a_trace_as_it_is():
    with pytest.raises(KeyError, match="missing"):
        run(*start(Model(lambda self, x: {}["missing"]), squares, compile=True), batches(), 0.1)


@torch.compile(backend="eager")
def compiled_linear(x, weight):
    return F.linear(x, weight)


@pytest.mark.long
@pytest.mark.parametrize("compile", [False, True])
def test_a_step_may_call_a_function_under_torch_compile(compile):
    model = Model(lambda self, x: compiled_linear(x, self.q.weight))
    assert_matches(run(*start(model, squares, compile=compile), batches(), 0.1), with_sgd(model))


@pytest.mark.long
def test_a_graph_may_branch_with_torch_cond():
    model = Model(lambda _, x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    assert_matches(run(*start(model, squares, compile=True), batches(), 0.1), with_sgd(model))
