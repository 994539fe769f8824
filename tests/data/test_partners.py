"""torchdata's loader and Hugging Face's iterables: read again, or trusted to jump."""

import json

import datasets
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import policies
from functrain.errors import ProgramChanged
from tests.data.starts import flat, in_pieces, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for shard in range(4):
        lines = (json.dumps({"id": 12 * shard + row}) + "\n" for row in range(12))
        (folder / f"{shard}.jsonl").write_text("".join(lines))
    return sorted(map(str, folder.iterdir()))


def lines_of(paths):
    for path in paths:
        with open(path) as file:  # noqa: PTH123
            yield from map(json.loads, file)


def stream(files):
    return datasets.IterableDataset.from_generator(lines_of, gen_kwargs={"paths": files})


def pack(rows):
    ids = rows["id"]
    return {"id": [100 * one + other for one, other in zip(ids[::2], ids[1::2], strict=False)]}


STREAMS = {
    "plain": stream,
    "shuffled": lambda files: stream(files).shuffle(seed=1, buffer_size=7),
    "interleaved": lambda files: datasets.interleave_datasets(
        [stream(files[:2]), stream(files[2:])], [0.7, 0.3], seed=2
    ),
    "packed": lambda files: stream(files).map(pack, batched=True, batch_size=6),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [data.DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_hugging_face_stream_resumes_exactly(tmp_path, files, kind, loader, workers):
    def feed():
        return ft.Feed(loader(STREAMS[kind](files), 4, num_workers=workers))

    unsaved = start(tmp_path / "whole", feed(), steps=17)
    often = policies.keep_milestones(ft.every(steps=3))
    assert in_pieces(tmp_path / "cut", feed, [2, 5, 14, 17], often) == unsaved


LOADERS = [(data.DataLoader, 0), (StatefulDataLoader, 0), (StatefulDataLoader, 2)]


@pytest.mark.parametrize(("loader", "workers"), LOADERS)
@pytest.mark.parametrize("kind", ["plain", "interleaved", "packed"])
def test_a_hugging_face_stream_with_a_whole_state_can_be_trusted(
    tmp_path, files, kind, loader, workers
):
    def feed(trusts=True):
        return ft.Feed(loader(STREAMS[kind](files), 4, num_workers=workers), trust_state=trusts)

    whole = start(tmp_path / "whole", feed(False), steps=17)
    assert in_pieces(tmp_path / "cut", feed, [2, 5, 14, 17]) == whole


# With workers, `datasets` fails to load the state of a shuffled stream.
@pytest.mark.parametrize(("loader", "workers"), LOADERS[:2])
def test_a_shuffle_buffer_is_lost_only_to_those_who_trust_the_state(
    tmp_path, files, loader, workers
):
    def run(folder, trusts, **limit):
        rows = loader(STREAMS["shuffled"](files), 4, num_workers=workers)
        return flat(start(tmp_path / folder, ft.Feed(rows, trust_state=trusts), **limit))

    assert sorted(run("again", True, steps=3) + run("again", False, epochs=1)) == list(range(48))
    seen = run("jumped", False, steps=3) + run("jumped", True, steps=4)
    with pytest.raises(ProgramChanged, match="Pass trust_state=True as before"):
        run("jumped", False, epochs=1)
    seen += run("jumped", True, epochs=1)
    assert len(set(seen)) == len(seen) < 48


class Noisy(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return 100 * index + int(torch.randint(100, ()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_in_objects", [False, True])
def test_a_stateful_loader_keeps_its_order_and_augmentation(tmp_path, workers, is_in_objects):
    def run(folder, steps):
        loader = StatefulDataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
        objects = {"data": loader} if is_in_objects and folder == "cut" else {}
        return start(tmp_path / folder, ft.Feed(loader, seed=0), objects=objects, steps=steps)

    assert flat(run("cut", steps) for steps in (2, 5, 7, 12)) == run("whole", 12)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_trusted_stateful_loader_keeps_its_order(tmp_path, workers):
    def feed():
        loader = StatefulDataLoader(range(20), 4, shuffle=True, num_workers=workers)
        return ft.Feed(loader, seed=0, accumulate=2, trust_state=True)

    whole = start(tmp_path / "whole", feed(), steps=8)
    assert in_pieces(tmp_path / "cut", feed, [1, 2, 3, 5, 6, 8]) == whole


class Tape(data.IterableDataset):
    def __init__(self, step=1):
        self.position, self.read, self.step = 0, 0, step

    def __iter__(self):
        while True:
            self.position, self.read = self.position + 1, self.read + 1
            yield (self.position - 1) * self.step

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    ("loader", "batch"), [(data.DataLoader, 2), (data.DataLoader, 5), (StatefulDataLoader, 2)]
)
@pytest.mark.parametrize("trusts", [False, True])
def test_a_stream_jumps_only_if_its_state_is_trusted_at_the_resume(tmp_path, loader, batch, trusts):
    start(tmp_path, ft.Feed(loader(Tape(), 2)), steps=200)
    seen = start(tmp_path, ft.Feed(loader(tape := Tape(), batch), trust_state=trusts), steps=201)
    assert seen == [list(range(400, 400 + batch))]
    assert tape.read == (0 if trusts else 400) + batch


def test_a_fork_onto_another_stream_does_not_jump_into_it(tmp_path):
    start(tmp_path / "parent", data.DataLoader(Tape(), 2), steps=5)
    for step, first in ((1, [10, 11]), (7, [0, 7])):
        ft.fork(tmp_path / "parent", tmp_path / str(step))
        feed = ft.Feed(data.DataLoader(Tape(step), 2), trust_state=True)
        assert start(tmp_path / str(step), feed, steps=6) == [first]


def test_a_long_reading_says_how_to_jump(tmp_path):
    start(tmp_path, ft.Feed(data.DataLoader(Tape()), accumulate=5000), steps=2)
    with pytest.warns(UserWarning, match="first 10,000 batches are being read again.*trust_state"):
        assert start(tmp_path, data.DataLoader(Tape()), steps=3) == [[10_000]]


def test_a_hugging_face_stream_over_local_files_jumps(tmp_path, files):
    read = []

    def feed():
        rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return ft.Feed(
            data.DataLoader(rows.map(lambda row: read.append(row["id"]) or row), 4),
            trust_state=True,
        )

    start(tmp_path, feed(), steps=10)
    read.clear()
    assert start(tmp_path, feed(), steps=11) == [[40, 41, 42, 43]]
    assert min(read) >= 36


@pytest.mark.parametrize("trusts", [False, True])
def test_a_save_reads_nothing_ahead(tmp_path, trusts):
    saving, tape = policies.keep_milestones(ft.every(steps=1)), Tape()
    start(tmp_path, ft.Feed(data.DataLoader(tape), trust_state=trusts), saving, steps=5)
    assert tape.read == 5


def test_finding_a_rate_uses_up_none_of_a_stream(tmp_path):
    feed, model = ft.Feed(data.DataLoader(Tape(), 2)), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    step = ft.train_step(model, lambda model, batch: model(batch / 99).square().mean(), optimizer)
    ft.find_lr(feed, step, {"model": model, "optimizer": optimizer})
    assert start(tmp_path, feed, steps=1) == [[0, 1]]
