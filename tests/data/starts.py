"""Starts a run that only notes its batches."""

import functrain as ft
from functrain import policies


def rows(batch):
    """The samples of a step, without its fillers."""
    if isinstance(batch, ft.MicroBatches):
        return [row for each in batch[: len(batch) - batch.fillers] for row in rows(each)]
    values = batch["id"] if isinstance(batch, dict) else batch
    return values.tolist() if hasattr(values, "tolist") else list(values)


def start(folder, feed, *extra, objects=None, group=None, accept=(), seen=None, **limit):
    """Each step's samples, until the limit in steps or epochs."""
    seen = [] if seen is None else seen
    policy = ft.chain(
        policies.keep_latest(ft.every(steps=10**6)), policies.stop_after(**limit), *extra
    )
    options = {"objects": objects, "trackers": [], "group": group, "accept": accept}
    with ft.Runner(policy, folder, **options) as runner:
        for state, batch in runner.batches(feed):
            seen.append(rows(batch))
            runner.step(state)
    return seen


def files_in(folder):
    paths = (each for each in folder.rglob("*") if each.is_file() and each.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def in_pieces(folder, make_feed, stops, *extra):
    return [batch for stop in stops for batch in start(folder, make_feed(), *extra, steps=stop)]


def flat(steps):
    return [row for step in steps for row in step]
