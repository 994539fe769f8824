"""torchdata's loader and Hugging Face's iterables: exact always, and at once where they can be."""

import json

import datasets
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import policies
from tests.data.starts import flat, in_pieces, start

pytestmark = pytest.mark.filterwarnings("error::functrain.errors.ResumeWarning")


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
        return start(tmp_path / folder, ft.Feed(loader), objects=objects, steps=steps)

    assert flat(run("cut", steps) for steps in (2, 5, 7, 12)) == run("whole", 12)


class Tape(data.IterableDataset):
    def __init__(self):
        self.position = self.read = 0

    def __iter__(self):
        while True:
            self.position, self.read = self.position + 1, self.read + 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    ("loader", "batch"), [(data.DataLoader, 2), (data.DataLoader, 5), (StatefulDataLoader, 2)]
)
def test_a_stream_with_a_state_jumps_to_its_place(tmp_path, loader, batch):
    start(tmp_path, ft.Feed(loader(Tape(), 2)), steps=200)
    seen = start(tmp_path, ft.Feed(loader(tape := Tape(), batch)), steps=201)
    assert seen == [list(range(400, 400 + batch))]
    assert tape.read <= 12


def test_a_hugging_face_stream_over_local_files_jumps(tmp_path, files):
    read = []

    def feed():
        rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return ft.Feed(data.DataLoader(rows.map(lambda row: read.append(row["id"]) or row), 4))

    start(tmp_path, feed(), steps=10)
    read.clear()
    assert start(tmp_path, feed(), steps=11) == [[40, 41, 42, 43]]
    assert min(read) >= 36


def test_a_stream_with_no_state_is_never_read_ahead(tmp_path):
    class OnPolicy(data.IterableDataset):
        read = 0

        def __iter__(self):
            while True:
                self.read += 1
                yield self.read

    saving = policies.keep_milestones(ft.every(steps=1))
    start(tmp_path, ft.Feed(data.DataLoader(rollouts := OnPolicy())), saving, steps=5)
    assert rollouts.read == 5


def test_an_error_met_in_reading_ahead_waits_for_its_turn(tmp_path):
    class Torn(Tape):
        def __iter__(self):
            yield from (0, 1)
            raise OSError("a torn shard")

    saving = policies.keep_milestones(ft.every(steps=2))
    with pytest.raises(OSError, match="a torn shard"):
        start(tmp_path, ft.Feed(data.DataLoader(Torn())), saving, steps=5)
    assert ft.read_state(tmp_path).step == 2


def test_finding_a_rate_uses_up_none_of_a_stream(tmp_path):
    feed, model = ft.Feed(data.DataLoader(Tape(), 2)), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    step = ft.train_step(model, lambda model, batch: model(batch / 99).square().mean(), optimizer)
    ft.find_lr(feed, step, {"model": model, "optimizer": optimizer})
    assert start(tmp_path, feed, steps=1) == [[0, 1]]
