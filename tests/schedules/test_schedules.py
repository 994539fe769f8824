import inspect
import math
import pickle
import sys
from fractions import Fraction

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from functrain import schedules as s
from functrain.errors import ConfigError

FALL = s.linear(start=1.0, end=0.0, steps=4)
ONE_OF_EACH = [
    s.constant(value=0.1),
    FALL,
    s.cosine(start=1, end=0.1, steps=40),
    s.geometric(start=1e-5, end=1, steps=40),
    s.polynomial(start=1, end=0, steps=40, power=2),
    s.exponential(start=1, factor=0.5, period_steps=7),
    s.step_decay(start=1, factor=0.5, period_steps=7),
    s.multi_step(start=1, factor=0.1, boundaries=[20, 30]),
    s.inverse_sqrt(peak=1, warmup_steps=20),
    s.cosine_restarts(peak=1, period_steps=3, peak_decay=0.9),
    s.cosine_restarts(peak=1, period_steps=3, period_growth=2),
    s.cosine_restarts(peak=1, period_steps=3, period_growth=1.0001, cycles=5),
    s.cyclic(start=0.1, peak=1, up_steps=3, peak_decay=0.5, decay_per_step=0.99),
    s.one_cycle(peak=1, total_steps=50),
    s.warmup_linear(peak=1, warmup_steps=5, total_steps=40),
    s.warmup_cosine(peak=1, warmup_fraction=0.1, total_steps=40),
    s.warmup_constant(peak=1, warmup_steps=20),
    s.warmup_stable_decay(peak=1, warmup_steps=5, decay_steps=5, total_steps=40),
    s.with_warmup(FALL, warmup_steps=8),
    s.join(FALL, FALL, boundaries=[8]),
    s.product(FALL, FALL),
    s.clamp(FALL, minimum=0.3),
    s.hold(FALL, steps=3),
]
each_schedule = pytest.mark.parametrize("schedule", ONE_OF_EACH, ids=repr)


def values(schedule, count):
    return [schedule(step) for step in range(count)]


def test_the_samples_cover_every_public_schedule():
    assert {repr(each).partition("(")[0] for each in ONE_OF_EACH} == {*s.__all__} - {"Schedule"}


@each_schedule
def test_a_schedule_prints_as_code_that_builds_an_equal_one(schedule):
    rebuilt = eval(repr(schedule), vars(s))
    assert rebuilt == schedule and hash(rebuilt) == hash(schedule)
    assert sum(other == schedule for other in ONE_OF_EACH) == 1


@each_schedule
def test_a_schedule_pickles_and_cannot_be_changed(schedule):
    copy = pickle.loads(pickle.dumps(schedule))
    assert (copy, repr(copy), values(copy, 50)) == (schedule, repr(schedule), values(schedule, 50))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        schedule._formula = abs


def lines_run(schedule, step):
    count = 0

    def tracer(frame, what, argument):
        nonlocal count
        count += what == "line" and "schedules" in frame.f_code.co_filename
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        schedule(step)
    finally:
        sys.settrace(previous)
    return count


@each_schedule
def test_step_ten_to_the_twelfth_runs_no_more_lines_than_step_ten(schedule):
    assert 0 < lines_run(schedule, 10**12) <= lines_run(schedule, 10)
    assert 0 <= schedule(10**12) <= 1


@each_schedule
def test_a_value_is_a_plain_float_and_a_negative_step_is_refused(schedule):
    assert type(schedule(np.int64(2))) is float
    with pytest.raises(ConfigError, match=r"starts at step 0.* -1"):
        schedule(-1)


def test_every_argument_but_a_schedule_is_keyword_only():
    for name in {*s.__all__} - {"Schedule"}:
        for parameter in inspect.signature(getattr(s, name)).parameters.values():
            assert parameter.kind is parameter.KEYWORD_ONLY or "schedule" in parameter.name


@pytest.mark.parametrize("build", [s.warmup_linear, s.warmup_cosine])
class TestWarmups:
    def test_a_warmup_as_long_as_the_run_holds_the_peak(self, build):
        schedule = build(peak=1, warmup_steps=4, total_steps=4)
        assert values(schedule, 7) == [0, 0.25, 0.5, 0.75, 1, 1, 1]

    def test_a_warmup_of_zero_starts_at_the_peak(self, build):
        assert values(build(peak=1, warmup_steps=0, total_steps=2), 3) == [1, 0.5, 0]
        assert build(peak=1, warmup_steps=0, total_steps=2, warmup="geometric")(0) == 1

    def test_the_total_includes_the_warmup_and_the_end_is_held(self, build):
        schedule = build(peak=1, warmup_steps=5, total_steps=10)
        assert [schedule(step) for step in (5, 10, 20)] == [1, 0, 0]

    def test_one_step_and_the_whole_run_are_different_arguments(self, build):
        assert build(peak=1, warmup_steps=1, total_steps=10)(1) == 1
        assert build(peak=1, warmup_fraction=1, total_steps=10)(1) == 0.1

    def test_a_fraction_goes_to_the_nearest_step(self, build):
        # 0.07 * 100 is 7.000000000000001, and 0.29 * 100 is 28.999999999999996.
        for fraction, steps in ((0.07, 7), (0.29, 29)):
            by_steps = build(peak=1, warmup_steps=steps, total_steps=100)
            assert build(peak=1, warmup_fraction=fraction, total_steps=100) == by_steps

    def test_a_geometric_warmup_starts_at_start_and_the_end_is_a_floor(self, build):
        schedule = build(
            peak=1, start=0.01, end=0.2, warmup="geometric", warmup_steps=2, total_steps=4
        )
        assert values(schedule, 7) == pytest.approx([0.01, 0.1, 1, 0.6, 0.2, 0.2, 0.2])


def test_phases_of_length_zero_are_skipped():
    arguments = {"peak": 1, "warmup_steps": 2, "total_steps": 4}
    assert values(s.warmup_stable_decay(**arguments, decay_steps=2), 6) == [0, 0.5, 1, 0.5, 0, 0]
    assert values(s.warmup_stable_decay(**arguments, decay_steps=0), 6) == [0, 0.5, 1, 1, 1, 1]
    assert s.join(s.constant(value=9), FALL, boundaries=[0])(0) == 1
    assert s.with_warmup(FALL, warmup_steps=0) == FALL
    assert s.linear(start=0, end=1, steps=0)(0) == 1
    assert values(s.cyclic(start=0, peak=1, up_steps=2, down_steps=0), 4) == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize("three_phase", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.25, 0.5])
@pytest.mark.parametrize("total", [2, 3, 4, 10])
def test_a_very_short_one_cycle_stays_in_range_and_reaches_its_end(total, fraction, three_phase):
    schedule = s.one_cycle(
        peak=1, end=0.01, total_steps=total, warmup_fraction=fraction, three_phase=three_phase
    )
    assert all(0.01 <= value <= 1 for value in values(schedule, total))
    assert [schedule(total - 1), schedule(total + 5)] == pytest.approx([0.01, 0.01])


def test_restarts_decay_towards_the_floor_and_never_go_below_it():
    schedule = s.cosine_restarts(peak=5, end=1, period_steps=2, period_growth=2, peak_decay=0.5)
    assert [schedule(step) for step in (0, 1, 2, 4, 6, 14)] == [5, 3, 3, 2, 2, 1.5]
    assert min(values(schedule, 3000)) >= 1


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.floats(1.001, 3))
def test_restarts_fall_on_the_rounded_sums_of_their_periods(period, growth):
    schedule = s.cosine_restarts(peak=1, period_steps=period, period_growth=growth)
    expected, begins, length = [], Fraction(0), Fraction(period)
    while begins < 299:
        if abs(begins % 1 - 0.5) < 1e-9:
            return  # a tie may round either way
        expected.append(round(begins))
        begins, length = begins + length, length * Fraction(growth)
    assert [step for step in range(expected[-1] + 1) if schedule(step) == 1] == expected


@pytest.mark.parametrize("growth", [2, 3, 10])
def test_a_restart_far_away_is_on_the_exact_step(growth):
    schedule = s.cosine_restarts(peak=1, period_steps=7, period_growth=growth)
    begins, length = 7, 7 * growth
    while begins < 10**13:
        assert schedule(begins) == 1 and schedule(begins - 1) < 0.1
        begins, length = begins + length, length * growth


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.floats(1e-9, 10), st.floats(1e-9, 10), st.integers(1, 50))
def test_a_ramp_has_exact_ends_and_never_turns_back(start, end, steps):
    for build in (s.linear, s.cosine, s.geometric):
        curve = values(build(start=start, end=end, steps=steps), steps + 2)
        assert (curve[0], curve[-2], curve[-1]) == (start, end, end)
        assert curve == pytest.approx(sorted(curve, reverse=start > end), rel=1e-12)


def test_a_warmup_by_fraction_delays_the_whole_schedule():
    schedule = s.with_warmup(FALL, warmup_fraction=1 / 3, total_steps=6, start=0.5)
    assert values(schedule, 8) == [0.5, 0.75, 1, 0.75, 0.5, 0.25, 0, 0]


def test_a_plain_function_inside_a_combinator_is_given_whole_steps():
    table = [3.0, 2.0, 1.0].__getitem__
    assert values(s.hold(s.with_warmup(table, warmup_steps=2), steps=2), 6) == [0, 0, 3, 3, 1, 1]


def test_clamp_applies_both_bounds():
    assert values(s.clamp(FALL, minimum=0.3, maximum=0.8), 5) == [0.8, 0.75, 0.5, 0.3, 0.3]


def test_a_list_of_boundaries_is_not_shared():
    boundaries = [2]
    schedule = s.multi_step(start=1, factor=0.5, boundaries=boundaries)
    boundaries[0] = 9
    assert schedule(2) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("constant(value=nan)", "value must be a finite number, got nan"),
        ("constant(value='1e-3')", "value must be a finite number, got '1e-3'"),
        ("linear(start=1, end=0, steps=-1)", "steps must be an integer of at least 0, got -1"),
        ("cosine(start=1, end=0, steps=10.5)", "steps must be an integer .* got 10.5"),
        ("geometric(start=0, end=1, steps=5)", "must be above 0.* from 0.0 to 1.0"),
        ("polynomial(start=1, end=0, steps=5, power=0)", "power .* above 0, got 0"),
        ("exponential(start=1, factor=2)", "factor .* at most 1, got 2"),
        ("step_decay(start=1, factor=0.5, period_steps=0)", "period_steps .* got 0"),
        ("multi_step(start=1, factor=0.5, boundaries=[5, 3])", r"cannot go down: \[5, 3\]"),
        ("multi_step(start=1, factor=0.5, boundaries=5)", "a list of steps.* got 5"),
        ("warmup_linear(peak=1, warmup_steps=5, total_steps=4)", "5 is more than total_steps=4"),
        ("warmup_linear(peak=1, warmup_steps=0.1, total_steps=9)", "write warmup_fraction=0.1"),
        ("warmup_linear(peak=1, warmup_steps=0, total_steps=0)", "total_steps .* got 0"),
        ("warmup_linear(peak=None, warmup_steps=1, total_steps=4)", "peak must be .* got None"),
        ("warmup_cosine(peak=1, total_steps=4)", "exactly one of"),
        ("warmup_cosine(peak=1, warmup_steps=1, warmup_fraction=0.5, total_steps=4)", "one of"),
        ("warmup_cosine(peak=1, warmup_fraction=5, total_steps=9)", "at most 1, got 5"),
        ("warmup_constant(peak=1, warmup_fraction=0.1)", "needs total_steps="),
        ("warmup_constant(peak=1, warmup_steps=2, warmup='geometric')", "from 0.0 to 1.0"),
        ("warmup_constant(peak=1, warmup_steps=2, warmup='exp')", "one of 'linear'.* got 'exp'"),
        ("warmup_stable_decay(peak=1, warmup_steps=3, decay_steps=3, total_steps=5)", "not fit"),
        ("inverse_sqrt(peak=1, warmup_steps=0)", "needs timescale_steps="),
        ("cosine_restarts(peak=1, period_steps=5, period_growth=0.5)", "at least 1, got 0.5"),
        ("cyclic(start=0, peak=1, up_steps=0)", "up_steps .* got 0"),
        ("one_cycle(peak=1, total_steps=9, warmup_fraction=0.6, three_phase=True)", "at most 0.5"),
        ("join(FALL, FALL, boundaries=[])", r"got 2 schedules and boundaries=\[\]"),
        ("product()", "at least one"),
        ("product(FALL, 0.1)", "schedule must be .* got 0.1"),
        ("clamp(FALL)", "needs minimum="),
        ("clamp(FALL, minimum=2, maximum=1)", "minimum=2 is above maximum=1"),
        ("hold(FALL, steps=None)", "steps .* got None"),
    ],
)
def test_a_bad_argument_fails_when_the_schedule_is_built(call, message):
    with pytest.raises(ConfigError, match=message):
        eval(call, {**vars(s), "FALL": FALL, "nan": math.nan})
