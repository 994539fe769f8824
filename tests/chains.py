"""Seeded random chains of policies, wrapped and not, with the scores and losses to feed them."""

from math import nan

import attrs

import functrain as ft
from functrain import every, schedules
from functrain import policies as p

LOSS = ft.Monitor("val/loss", mode="min")
STEPS = 24
USUAL_TOKENS = 10
UNITS = ("steps", "epochs", "evaluations", "tokens")


@attrs.frozen
class Tick:
    number: int


@attrs.frozen
class Tally:
    events: int = 0


TALLY = ft.Slot("tally", Tally())


def always(state, event):
    return True


def on_odd_steps(state, event):
    return state.step % 2 == 1


def on_tick(state, event):
    return isinstance(event, Tick)


def tally(state, event):
    if not isinstance(event, Tick | ft.Evaluated):
        return state, ()
    return TALLY.set(state, Tally(TALLY.get(state).events + 1)), ()


def trigger(random, units=UNITS, depth=2):
    def amount(most):
        unit = random.choice(units)
        return {unit: random.randint(1, most * (USUAL_TOKENS if unit == "tokens" else 1))}

    inner = trigger(random, units, depth - 1) if depth else None
    match random.randrange(7) if depth else None:
        case 0:
            return inner | random.choice([trigger(random, units, depth - 1), on_tick])
        case 1:
            return inner.after(**amount(9))
        case 2:
            return inner.until(**amount(9))
        case 3:
            return inner.unless(random.choice([on_odd_steps, every(steps=3)]))
    return every(**amount(5))


def wrapped(random, policy):
    match random.randrange(6):
        case 0:
            return p.when(always, policy)
        case 1:
            return ft.chain(p.when(always, ft.chain(policy)))
        case 2:
            return lambda state, event: policy(state, event)
        case 3:
            return ft.declare(lambda state, event: policy(state, event), ft.declaration_of(policy))
    return policy


def members(random, units=UNITS):
    def when():
        return trigger(random, units)

    def coin():
        return random.random() < 0.5

    recover = p.recover(every(steps=random.randint(2, 5)), window=3, rate_factor=0.5)
    optional = [
        p.keep_top_k(LOSS, k=random.randint(1, 3), weights_only=coin()),
        p.keep_latest(when(), n=random.randint(1, 2)),
        p.keep_milestones(when(), weights_only=coin()),
        p.early_stop(LOSS, patience=random.randint(2, 6)),
        p.reduce_on_plateau(LOSS, patience=1, factor=0.5, cooldown=random.randint(0, 1)),
        p.restore_best(LOSS),
        p.log_metrics(when()),
        p.remove_checkpoints(keep_best=coin()),
        p.check_monitors(),
        p.stop_after(epochs=random.randint(3, 9)),
        *([p.stop_after(tokens=random.randint(100, 400))] if "tokens" in units else []),
        random.choice([recover, p.stop_on_nonfinite()]),
        p.when(when(), p.keep_latest(always, weights_only=True)),
        tally,
    ]
    by, scale = ("tokens", USUAL_TOKENS) if "tokens" in units and coin() else ("steps", 1)
    chosen = [
        p.follow_schedule(
            schedules.warmup_cosine(peak=0.5, warmup_steps=4 * scale, total_steps=40 * scale), by=by
        ),
        p.evaluate(every(steps=random.randint(2, 9)) | trigger(random, (by, "epochs"))),
        p.stop_after(steps=STEPS),
        *(each for each in optional if coin()),
    ]
    return [wrapped(random, each) for each in random.sample(chosen, len(chosen))]


def results(random):
    scores = [{LOSS.name: random.choice([1, 2, 2, 3, 4, nan])} for _ in range(100)]
    losses = random.choices([1.0, 1.25, 64.0, nan], [30, 30, 1, 2], k=STEPS)
    tokens = random.choices([0, 1, 7, USUAL_TOKENS, 45], [1, 1, 3, 3, 1], k=STEPS)
    losses = [{"loss": loss, "tokens": ft.Count(n)} for loss, n in zip(losses, tokens, strict=True)]
    extras = [Tick(1), Tick(2), ft.Evaluated({LOSS.name: 0.5}), ft.Evaluated({LOSS.name: 9})]
    events = {random.randint(1, STEPS): event for event in extras}
    if random.random() < 0.2:
        events[random.randint(1, STEPS)] = ft.Interrupted()
    return scores, losses, events
