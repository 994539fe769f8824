"""How long a stream whose state is trusted takes to give its first batch after a resume.

python benchmarks/streams.py
"""

import tempfile
import time
from pathlib import Path

import torch
from ratios import compare
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import policies

BATCH, WIDTH = 8, 64


class Rows(IterableDataset):
    """Rows of a file, from an offset."""

    def __init__(self, path):
        self.path, self.offset = path, 0

    def __iter__(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while row := file.read(WIDTH):
                self.offset += WIDTH
                yield torch.frombuffer(bytearray(row), dtype=torch.uint8)

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def timed(work):
    def measure():
        start = time.perf_counter()
        kept = work()  # so that ending the workers is not timed
        seconds = time.perf_counter() - start
        del kept
        return seconds

    return measure


def alone(make_loader, batches):
    loader = make_loader()
    for _ in zip(range(batches), loader, strict=False):
        pass
    saved = loader.state_dict()

    def resume():
        resumed = make_loader()
        resumed.load_state_dict(saved)
        return resumed, next(iter(resumed))

    return timed(resume)


def with_feed(make_loader, batches, folder):
    feed = ft.Feed(make_loader())
    policy = ft.chain(policies.keep_latest(ft.every(epochs=1)), policies.stop_after(steps=batches))
    with ft.Runner(policy, folder, trackers=[]) as runner:
        state = ft.fit(runner, feed, lambda batch: None)
    saved = feed.state_dict()

    def resume():
        resumed = ft.Feed(make_loader(), trust_state=True)
        resumed.load_state_dict(saved)
        return resumed, resumed.at(state)

    return timed(resume)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows")
        path.write_bytes(torch.randint(256, (100_100 * BATCH * WIDTH,)).byte().numpy().tobytes())
        # Workers are slow to get anywhere with rows so small.
        for workers, far in ((0, 100_000), (2, 5_000)):

            def make_loader(workers=workers):
                return StatefulDataLoader(Rows(path), BATCH, num_workers=workers)

            contenders = {f"StatefulDataLoader alone, after {far:,}": alone(make_loader, far)}
            for batches in (1_000, far):
                run = Path(folder, f"{workers}-{batches}")
                contenders[f"Feed, after {batches:,}"] = with_feed(make_loader, batches, run)
            compare(f"The first batch, with {workers} workers", contenders, 41, "ms", 1e3)


if __name__ == "__main__":
    main()
