"""Starts a run that only notes its batches."""

import functrain as ft
from functrain import policies


def rows(batch):
    """The samples of a step, without its fillers."""
    if isinstance(batch, ft.MicroBatches):
        return [row for each in batch[: len(batch) - batch.fillers] for row in rows(each)]
    values = batch["id"] if isinstance(batch, dict) else batch
    return values.tolist() if hasattr(values, "tolist") else list(values)


def start(folder, feed, *extra, objects=None, group=None, **limit):
    """Each step's samples, until the limit in steps or epochs."""
    seen = []
    policy = ft.chain(
        policies.keep_latest(ft.every(steps=10**6)), policies.stop_after(**limit), *extra
    )
    with ft.Runner(policy, folder, objects=objects, trackers=[], group=group) as runner:
        ft.fit(runner, feed, lambda batch: seen.append(rows(batch)))
    return seen


def in_pieces(folder, make_feed, stops, *extra):
    return [batch for stop in stops for batch in start(folder, make_feed(), *extra, steps=stop)]


def flat(steps):
    return [row for step in steps for row in step]
