"""Draw every schedule: python examples/schedule_gallery.py docs/images/schedules.png"""

import argparse

from matplotlib.figure import Figure

import functrain as ft
from functrain import schedules as s

STEPS = 1000
FALL = s.cosine(start=1.0, end=0.0, steps=STEPS)
WAVES = s.cyclic(start=0.5, peak=1.0, up_steps=60)
RESTARTS = s.cosine_restarts(peak=1.0, period_steps=300)

GALLERY = {
    "constant": s.constant(value=0.6),
    "linear": s.linear(start=1.0, end=0.1, steps=800),
    "cosine": s.cosine(start=1.0, end=0.1, steps=800),
    "geometric": s.geometric(start=0.01, end=1.0, steps=800),
    "polynomial": s.polynomial(start=1.0, end=0.1, steps=800, power=3),
    "exponential": s.exponential(start=1.0, factor=0.5, period_steps=200),
    "step_decay": s.step_decay(start=1.0, factor=0.5, period_steps=220),
    "multi_step": s.multi_step(start=1.0, factor=0.3, boundaries=[500, 800]),
    "warmup_constant": s.warmup_constant(peak=1.0, warmup_steps=150),
    "warmup_linear": s.warmup_linear(peak=1.0, warmup_steps=150, total_steps=STEPS),
    "warmup_cosine": s.warmup_cosine(peak=1.0, warmup_steps=150, total_steps=STEPS),
    "warmup_cosine: geometric warm-up": s.warmup_cosine(
        peak=1.0, start=0.01, end=0.1, warmup="geometric", warmup_steps=250, total_steps=STEPS
    ),
    "warmup_stable_decay": s.warmup_stable_decay(
        peak=1.0, warmup_steps=100, decay_steps=250, total_steps=STEPS, decay="sqrt"
    ),
    "inverse_sqrt": s.inverse_sqrt(peak=1.0, warmup_steps=100),
    "one_cycle": s.one_cycle(peak=1.0, total_steps=STEPS),
    "cyclic": s.cyclic(start=0.1, peak=1.0, up_steps=125, peak_decay=0.6),
    "cosine_restarts": RESTARTS,
    "cosine_restarts: growing, decaying": s.cosine_restarts(
        peak=1.0, period_steps=70, period_growth=2, peak_decay=0.75
    ),
    "with_warmup: before restarts": s.with_warmup(RESTARTS, warmup_steps=150),
    "join: waves, then a line": s.join(
        WAVES, s.linear(start=0.5, end=0.0, steps=400), boundaries=[480]
    ),
    "product: waves times a cosine": s.product(WAVES, FALL),
    "clamp: a cosine": s.clamp(FALL, minimum=0.2, maximum=0.8),
    "hold: a cosine, by epoch": s.hold(FALL, steps=100),
    "one_cycle: three phases": s.one_cycle(
        peak=1.0,
        start=0.2,
        total_steps=STEPS,
        warmup_fraction=0.4,
        shape="linear",
        three_phase=True,
    ),
}


def draw(path):
    figure = Figure(figsize=(12, 10), layout="constrained")
    grid = figure.subplots(6, 4, sharex=True, sharey=True)
    for axes, (title, schedule) in zip(grid.flat, GALLERY.items(), strict=True):
        ft.plot_schedule(schedule, steps=STEPS, axes=axes)
        axes.set_title(title, fontsize=11)
        axes.label_outer()
    figure.savefig(path, dpi=85)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="schedules.png")
    path = parser.parse_args().path
    draw(path)
    print(f"wrote {path}")
