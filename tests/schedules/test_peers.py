"""Each schedule against its counterpart in torch or transformers, over generated settings."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as peer
from transformers import optimization

from functrain import schedules

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
generated = settings(max_examples=40, derandomize=True, deadline=None, database=None)

rates = st.floats(1e-6, 10)
shares = st.floats(1e-3, 0.99)
floors = st.just(0.0) | shares
lengths = st.integers(1, 120)
warmups = st.integers(0, 40)


def agree(ours, rate, build, steps, setting="lr"):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate, momentum=0.9)
    theirs = build(optimizer)
    expected = []
    for step in range(steps):
        if step:
            theirs.step()
        expected.append(optimizer.param_groups[0][setting])
    # Purely relative, except where the peer's own rounding leaves a residue in place of zero.
    residues = [step for step, value in enumerate(expected) if abs(value) < 1e-15 * rate]
    found = [ours(step) for step in range(steps)]
    for step in residues:
        assert abs(found[step]) < 1e-15 * rate
        expected[step] = found[step]
    assert found == pytest.approx(expected, rel=1e-9, abs=0)


@generated
@given(rates)
def test_constant_matches_transformers(rate):
    agree(schedules.constant(value=rate), rate, optimization.get_constant_schedule, 5)


@generated
@given(rates, shares, floors, lengths)
def test_linear_matches_linear_lr(rate, first, last, steps):
    ours = schedules.linear(start=rate * first, end=rate * last, steps=steps)
    agree(ours, rate, lambda o: peer.LinearLR(o, first, last, steps), steps + 5)


@generated
@given(rates, floors, lengths)
def test_cosine_matches_cosine_annealing_lr_up_to_its_end(rate, floor, steps):
    ours = schedules.cosine(start=rate, end=rate * floor, steps=steps)
    agree(ours, rate, lambda o: peer.CosineAnnealingLR(o, steps, rate * floor), steps + 1)


@generated
@given(rates, st.floats(0.8, 1.2), lengths)
def test_geometric_matches_exponential_lr_up_to_its_end(rate, gamma, steps):
    ours = schedules.geometric(start=rate, end=rate * gamma**steps, steps=steps)
    agree(ours, rate, lambda o: peer.ExponentialLR(o, gamma), steps + 1)


@generated
@given(rates, lengths, st.floats(0.1, 4))
def test_polynomial_matches_polynomial_lr(rate, steps, power):
    ours = schedules.polynomial(start=rate, end=0, steps=steps, power=power)
    agree(ours, rate, lambda o: peer.PolynomialLR(o, steps, power), steps + 5)


@generated
@given(rates, st.floats(0.8, 1), st.integers(1, 9))
def test_exponential_matches_exponential_lr(rate, factor, period):
    ours = schedules.exponential(start=rate, factor=factor, period_steps=period)
    agree(ours, rate, lambda o: peer.ExponentialLR(o, factor ** (1 / period)), 120)


@generated
@given(rates, st.floats(0.1, 1), st.integers(1, 30))
def test_both_staircases_match_step_lr(rate, factor, period):
    arguments = {"start": rate, "factor": factor, "period_steps": period}
    stairs = schedules.step_decay(**arguments), schedules.exponential(**arguments, staircase=True)
    for ours in stairs:
        agree(ours, rate, lambda o: peer.StepLR(o, period, factor), 6 * period)


@generated
@given(rates, st.floats(0.1, 2), st.lists(st.integers(0, 50), max_size=6).map(sorted))
def test_multi_step_matches_multi_step_lr(rate, factor, boundaries):
    ours = schedules.multi_step(start=rate, factor=factor, boundaries=boundaries)
    agree(ours, rate, lambda o: peer.MultiStepLR(o, boundaries, factor), 60)


@generated
@given(rates, floors, st.integers(1, 30), st.integers(1, 4))
def test_cosine_restarts_matches_warm_restarts(rate, floor, period, growth):
    end = rate * floor
    ours = schedules.cosine_restarts(peak=rate, end=end, period_steps=period, period_growth=growth)
    agree(ours, rate, lambda o: peer.CosineAnnealingWarmRestarts(o, period, growth, end), 300)


@generated
@given(rates, shares, st.integers(1, 20), st.integers(1, 20), st.floats(0.9, 1), st.data())
def test_cyclic_matches_each_mode_of_cyclic_lr(peak, share, up, down, gamma, data):
    modes = {
        "triangular": {},
        "triangular2": {"peak_decay": 0.5},
        "exp_range": {"decay_per_step": gamma},
    }
    mode, start = data.draw(st.sampled_from(sorted(modes))), peak * share
    ours = schedules.cyclic(start=start, peak=peak, up_steps=up, down_steps=down, **modes[mode])
    agree(ours, start, lambda o: peer.CyclicLR(o, start, peak, up, down, mode, gamma), 150)


@generated
@given(rates, st.integers(4, 200), st.floats(0.05, 0.95), st.booleans(), st.booleans())
def test_one_cycle_matches_the_rate_and_momentum_of_one_cycle_lr(peak, total, share, cos, three):
    share = share / 2 if three else share
    assume(share * total > 1.001)
    ours = {"total_steps": total, "warmup_fraction": share, "three_phase": three}
    ours["shape"] = "cosine" if cos else "linear"
    theirs = {"pct_start": share, "three_phase": three}
    theirs["anneal_strategy"] = "cos" if cos else "linear"

    def build(optimizer):
        return peer.OneCycleLR(optimizer, peak, total, **theirs)

    agree(schedules.one_cycle(peak=peak, **ours), peak, build, total)
    momentum = schedules.one_cycle(start=0.95, peak=0.85, end=0.95, **ours)
    agree(momentum, peak, build, total, setting="momentum")


@generated
@given(rates, warmups, lengths)
def test_warmup_linear_matches_transformers(peak, warmup, rest):
    total = warmup + rest
    ours = schedules.warmup_linear(peak=peak, warmup_steps=warmup, total_steps=total)
    build = optimization.get_linear_schedule_with_warmup
    agree(ours, peak, lambda o: build(o, warmup, total), total + 5)


@generated
@given(rates, floors, warmups, lengths)
def test_warmup_cosine_matches_transformers_up_to_its_end(peak, floor, warmup, rest):
    total = warmup + rest
    arguments = {"peak": peak, "warmup_steps": warmup, "total_steps": total}
    build = optimization.get_cosine_schedule_with_warmup
    agree(schedules.warmup_cosine(**arguments), peak, lambda o: build(o, warmup, total), total + 1)
    ours = schedules.warmup_cosine(**arguments, end=peak * floor)
    floored = optimization.get_cosine_with_min_lr_schedule_with_warmup
    agree(ours, peak, lambda o: floored(o, warmup, total, min_lr_rate=floor), total + 1)


@generated
@given(rates, warmups)
def test_warmup_constant_matches_transformers(peak, warmup):
    ours = schedules.warmup_constant(peak=peak, warmup_steps=warmup)
    agree(ours, peak, lambda o: optimization.get_constant_schedule_with_warmup(o, warmup), 50)


@generated
@given(rates, st.integers(1, 40), st.none() | lengths)
def test_inverse_sqrt_matches_transformers(peak, warmup, timescale):
    ours = schedules.inverse_sqrt(peak=peak, warmup_steps=warmup, timescale_steps=timescale)
    agree(ours, peak, lambda o: optimization.get_inverse_sqrt_schedule(o, warmup, timescale), 150)


@generated
@given(
    rates,
    floors,
    st.tuples(warmups, warmups, lengths),
    st.sampled_from(["linear", "cosine"]),
    st.sampled_from(["linear", "cosine", "sqrt"]),
)
def test_warmup_stable_decay_matches_transformers(peak, floor, phases, rise, fall):
    (warmup, _, decay), total = phases, sum(phases)
    ours = schedules.warmup_stable_decay(
        peak=peak,
        start=peak * floor,
        end=peak * floor,
        warmup_steps=warmup,
        decay_steps=decay,
        total_steps=total,
        warmup=rise,
        decay=fall,
    )
    shapes = {"warmup_type": rise, "decay_type": fall.replace("sqrt", "1-sqrt")}

    def build(o):
        return optimization.get_wsd_schedule(o, warmup, decay, total, min_lr_ratio=floor, **shapes)

    agree(ours, peak, build, total + 5)


@generated
@given(rates, shares, warmups, lengths, st.floats(0.1, 4))
def test_a_warmup_before_a_polynomial_matches_transformers(peak, floor, warmup, rest, power):
    decay = schedules.polynomial(start=peak, end=peak * floor, steps=rest, power=power)
    ours, total = schedules.with_warmup(decay, warmup_steps=warmup), warmup + rest
    build = optimization.get_polynomial_decay_schedule_with_warmup
    agree(ours, peak, lambda o: build(o, warmup, total, peak * floor, power), total + 5)


@generated
@given(rates, warmups, st.integers(1, 30), st.integers(1, 7))
def test_a_warmup_before_restarts_matches_transformers(peak, warmup, period, cycles):
    restarts = schedules.cosine_restarts(peak=peak, period_steps=period, cycles=cycles)
    ours, total = schedules.with_warmup(restarts, warmup_steps=warmup), warmup + period * cycles
    build = optimization.get_cosine_with_hard_restarts_schedule_with_warmup
    agree(ours, peak, lambda o: build(o, warmup, total, cycles), total + 5)


@generated
@given(rates, shares, lengths, st.floats(0.8, 1))
def test_join_matches_sequential_lr(rate, factor, boundary, gamma):
    first = schedules.constant(value=rate * factor)
    second = schedules.exponential(start=rate, factor=gamma)

    def build(o):
        phases = [peer.ConstantLR(o, factor, boundary), peer.ExponentialLR(o, gamma)]
        return peer.SequentialLR(o, phases, [boundary])

    agree(schedules.join(first, second, boundaries=[boundary]), rate, build, boundary + 30)


@generated
@given(rates, shares, lengths, st.floats(0.8, 1))
def test_product_matches_chained_scheduler(rate, first, steps, gamma):
    ours = schedules.product(
        schedules.linear(start=first, end=1, steps=steps),
        schedules.exponential(start=rate, factor=gamma),
    )

    def build(o):
        return peer.ChainedScheduler(
            [peer.LinearLR(o, first, 1, steps), peer.ExponentialLR(o, gamma)]
        )

    agree(ours, rate, build, steps + 10)
