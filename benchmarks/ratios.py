"""Contenders take turns, and each is reported as the median of its ratios to the first."""

import random
import statistics


def compare(title, contenders, rounds, unit="µs", scale=1e6):
    """`contenders` maps a name to a function that does the work and returns its seconds."""
    seconds = {name: [] for name in contenders}
    order, chance = list(contenders), random.Random(0)
    for measure in contenders.values():
        measure()
    for _ in range(rounds):
        chance.shuffle(order)
        for name in order:
            seconds[name].append(contenders[name]())
    baseline = next(iter(seconds.values()))
    print(f"\n{title}\n{'':<44}{'ratio':>7}{'quartiles':>16}{unit:>10}")
    for name, values in seconds.items():
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        typical = statistics.median(values) * scale
        print(f"{name:<44}{median:>7.3f}{f'{low:.3f}-{high:.3f}':>16}{typical:>10.1f}", flush=True)
