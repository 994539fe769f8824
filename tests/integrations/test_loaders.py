"""A host's own loader goes on in mid-epoch, and gives what an unbroken run would have had."""

import multiprocessing
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from ignite.engine import Events
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import errors, policies
from functrain.integrations.accelerate import Runner
from tests.integrations.hosts import CrashError, join_as_a_launcher_would, long_unless
from tests.integrations.programs import SAMPLES, Module, Program
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(functrain|lightning.pytorch.loops)")
each_host = pytest.mark.parametrize("host", ["lightning", "ignite"])
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}


class Noisy(Dataset):
    """Sample n comes as n plus a multiple of 8."""

    def __init__(self, draw=lambda: int(torch.randint(8, ()))):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": torch.tensor(index + 8 * self.draw())}


class Buffered(IterableDataset):
    def __iter__(self):
        waiting = []
        for sample in SAMPLES:
            waiting.append(sample)
            if len(waiting) == 4:
                yield waiting.pop(int(torch.randint(4, ())))
        yield from waiting


class Counting:
    """A sampler that counts its own epochs."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(8), 8))


class Hesitant:
    """A batch sampler that draws for each batch."""

    def __len__(self):
        return 4

    def __iter__(self):
        left = list(range(8))
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(2)]


def with_own_noise():
    generator = np.random.default_rng(0)
    return DataLoader(Noisy(lambda: int(generator.integers(8))), 2, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "a generator": lambda: DataLoader(SAMPLES, 2, True, generator=torch.Generator().manual_seed(1)),
    "a dataset's generator": with_own_noise,
    "a sampler with a counter": lambda: DataLoader(SAMPLES, 2, sampler=Counting()),
    "a sampler that draws late": lambda: DataLoader(Noisy(), batch_sampler=Hesitant()),
    "a stream with a buffer": lambda: DataLoader(Buffered(), 2),
    "a list": lambda: Batches({"x": each} for each in torch.arange(8).split(2)),
    "torchdata's": lambda: StatefulDataLoader(SAMPLES, 2),
    "torchdata's on a stream": lambda: StatefulDataLoader(Stream(), 2),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, **FORK),
    "persistent workers": lambda: DataLoader(SAMPLES, 2, True, persistent_workers=True, **FORK),
}

USUAL = "shuffled", "a sampler that draws late", "a stream with a buffer", "torchdata's"


class Batches(list):
    """Lightning would take a plain list for one of loaders."""


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def samples_of(batches):
    return sorted(each % 8 for batch in batches for each in batch)


@each_host
@pytest.mark.parametrize("loader", [long_unless(each in USUAL, each) for each in LOADERS])
def test_a_broken_run_has_the_batches_and_the_weights_of_an_unbroken_one(host, loader, tmp_path):
    every_other = policies.keep_latest(ft.every(steps=2) | ft.every(epochs=1))
    usual = Program(steps=10, loader=LOADERS[loader], policy=(every_other,))
    whole = replace(usual).run(host, tmp_path / "whole")
    assert samples_of(whole.seen[:4]) == samples_of(whole.seen[4:8]) == list(range(8))
    seen = []
    for step in (3, 5):  # which go back to mid-epoch, and to the start of an epoch
        with pytest.raises(CrashError):
            (crashed := replace(usual, crash_after=step)).run(host, tmp_path / "parts")
        seen += crashed.seen[:-1]
    seen += replace(usual, signal_at=7).run(host, tmp_path / "parts").seen
    last = replace(usual).run(host, tmp_path / "parts")
    assert (seen + last.seen, last.weights()) == (whole.seen, whole.weights())


def test_an_ordinary_loader_gives_the_order_that_lightning_alone_would(tmp_path):
    def take_it_out(program, trainer):
        trainer.callbacks.remove(program.embedding)

    options = {"loader": LOADERS["shuffled"], "host_options": {"max_epochs": 2}, "steps": 99}
    alone = Program(customise=take_it_out, **options).run("lightning", tmp_path / "alone")
    assert Program(**options).run("lightning", tmp_path).seen == alone.seen


@each_host
def test_the_batches_that_were_done_are_not_loaded_again(host, tmp_path):
    loads = []

    def loader():
        return DataLoader(Noisy(lambda: loads.append(1) or 0), 2, shuffle=True)

    for steps in (3, 4):
        Program(steps=steps, loader=loader).run(host, tmp_path)
    assert len(loads) == 8


class Noting(Noisy):
    """It draws a coin that never comes up, if it `draws`."""

    def __init__(self, path, draws):
        self.path, self.draws = path, draws

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(f"{index} ")
        return {"x": torch.tensor(index + (self.draws and random.random() > 1))}


@pytest.mark.parametrize(
    ("host", "draws", "loads"),
    [("ignite", False, 0), long_unless(False, "lightning", False, 0), ("ignite", True, 1)],
)
def test_workers_load_them_again_only_if_they_draw(host, draws, loads, tmp_path):
    path = tmp_path / "loads"
    usual = Program(loader=lambda: DataLoader(Noting(path, draws), **FORK))
    replace(usual, steps=6).run(host, tmp_path / "run")
    path.unlink()
    assert replace(usual, steps=8).run(host, tmp_path / "run").seen == [[6], [7]]
    assert path.read_text().split().count("5") == loads


@pytest.mark.parametrize("host", ["ignite", long_unless(False, "lightning")])
def test_no_worker_outlives_a_run_that_stops_in_mid_epoch(host, tmp_path):
    before = set(multiprocessing.active_children())
    program = Program(steps=2, loader=LOADERS["workers"]).run(host, tmp_path)
    assert program.embedding.state.step == 2
    assert set(multiprocessing.active_children()) <= before


def unseeded(seed):
    return DataLoader(SAMPLES, 2, sampler=random.Random(seed).sample(range(8), 8))


def split(seed):
    return DataLoader(random_split(SAMPLES * 2, [8, 8], torch.Generator().manual_seed(seed))[0], 2)


def stream(seed):
    return ({"x": torch.tensor([n + seed])} for n in range(4))


@each_host
@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (unseeded, "does not give the batches up to number 2 as it did"),
        (split, "another split"),
        (lambda number: DataLoader(SAMPLES, 2 + 2 * number), "batches: 4 -> 2, batch size: 2 -> 4"),
    ],
    ids=["order", "split", "batch size"],
)
def test_data_that_cannot_go_on_is_refused_and_then_its_epoch_begins_again(
    host, loader, reason, tmp_path
):
    Program(steps=2, loader=partial(loader, 0)).run(host, tmp_path)
    changed = Program(steps=6, loader=partial(loader, 1))
    with pytest.raises(errors.ProgramChanged, match=f"data .*{reason}"):
        changed.run(host, tmp_path)
    assert changed.seen == []
    accepted = replace(changed, steps=3, options={"accept": ["data"]}).run(host, tmp_path)
    whole = [batch["x"].tolist() for batch in loader(1)]
    assert (accepted.seen + replace(changed).run(host, tmp_path).seen)[: len(whole)] == whole


@each_host
def test_a_stream_with_other_content_is_refused(host, tmp_path):
    Program(steps=2, loader=partial(stream, 0)).run(host, tmp_path)
    with pytest.raises(errors.ProgramChanged, match="does not give the batches"):
        Program(steps=4, loader=partial(stream, 1)).run(host, tmp_path)
    assert Program(steps=4, loader=partial(stream, 0)).run(host, tmp_path).seen == [[2], [3]]


@each_host
def test_the_batch_size_may_change_between_epochs_and_the_split_may_not(host, tmp_path):
    Program(steps=4, loader=partial(split, 0)).run(host, tmp_path)
    with pytest.raises(errors.ProgramChanged, match="another split"):
        Program(loader=partial(split, 1)).run(host, tmp_path)
    larger = Program(steps=7, loader=lambda: DataLoader(split(0).dataset, 4)).run(host, tmp_path)
    assert samples_of(larger.seen[:2]) == samples_of(e["x"].tolist() for e in split(0))
    assert (larger.embedding.state.epoch, larger.embedding.state.batch) == (2, 1)


@each_host
def test_an_epoch_of_a_stream_is_still_one_pass_at_another_batch_size(host, tmp_path):
    Program(steps=8, loader=lambda: DataLoader(Stream(), 2)).run(host, tmp_path)
    larger = Program(steps=11, loader=lambda: DataLoader(Stream(), 4)).run(host, tmp_path)
    assert larger.seen == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert (larger.embedding.state.epoch, larger.embedding.state.batch) == (3, 1)


@each_host
def test_a_loader_that_reads_a_feed_at_the_hosts_state_is_left_alone(host, tmp_path):
    class Positioned:
        def __init__(self, program):
            self.program, self.feed = program, ft.Feed(DataLoader(SAMPLES, 2, True), seed=0)

        def __len__(self):
            return 4

        def __iter__(self):
            while (batch := self.feed.at(self.program.embedding.state)) is not None:
                yield batch

    def start(steps):
        program = Program(steps=steps)
        program.loader = partial(Positioned, program)
        return program.run(host, tmp_path).seen

    assert samples_of(start(1) + start(4)) == list(range(8))


def test_an_epoch_that_ignites_handler_gives_to_the_sampler_is_remembered(tmp_path):
    def tell(program, engine):
        sampler = lambda: engine.state.dataloader.sampler  # noqa: E731
        engine.add_event_handler(
            Events.EPOCH_STARTED, lambda: sampler().set_epoch(engine.state.epoch)
        )

    def loader():
        return DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, 1, 0))

    usual = Program(steps=8, loader=loader, customise=tell)
    parts = [replace(usual, steps=steps).run("ignite", tmp_path / "parts").seen for steps in (5, 8)]
    assert parts[0] + parts[1] == usual.run("ignite", tmp_path / "whole").seen


def test_ignites_epochs_may_be_shorter_than_a_pass(tmp_path):
    usual = Program(steps=8, host_options={"epoch_length": 3})
    parts = [
        replace(usual, steps=steps).run("ignite", tmp_path / "parts").seen for steps in (3, 5, 8)
    ]
    assert sum(parts, []) == usual.run("ignite", tmp_path / "whole").seen  # noqa: RUF017


def test_lightnings_combined_loaders_each_go_on(tmp_path):
    class Joining(Module):
        def training_step(self, batch):
            return super().training_step({"x": torch.cat([each["x"] for each in batch])})

    def loaders():
        return [DataLoader(SAMPLES, 2, True), DataLoader(SAMPLES[:4], 2, True)]

    usual = Program(steps=8, loader=loaders, host_options={"module": Joining})
    parts = [
        replace(usual, steps=steps).run("lightning", tmp_path / "parts").seen for steps in (3, 6, 8)
    ]
    assert sum(parts, []) == usual.run("lightning", tmp_path / "whole").seen  # noqa: RUF017


def test_a_checkpoint_between_the_batches_of_one_update_loses_none_of_them(tmp_path):
    class Validating(Module):
        def validation_step(self, batch):
            self.log("loss", -float(self.trainer.fit_loop.total_batch_idx), batch_size=1)

    options = {"module": Validating, "validation": DataLoader(SAMPLES[:1]), "val_check_interval": 3}
    best = policies.keep_top_k(ft.Monitor("loss", mode="min"))
    usual = Program(steps=2, policy=(best,), host_options=options | {"accumulate_grad_batches": 2})
    whole = replace(usual).run("lightning", tmp_path / "whole")

    def crash(program, trainer):
        program.model.register_forward_pre_hook(
            lambda *_: 1 / (len(program.seen) < 3 or not program.model.training) and None
        )

    with pytest.raises(ZeroDivisionError):
        replace(usual, customise=crash).run("lightning", tmp_path / "parts")
    resumed = replace(usual).run("lightning", tmp_path / "parts")
    assert (resumed.seen, resumed.weights()) == (whole.seen[3:], whole.weights())


def test_a_checkpoint_of_lightnings_own_goes_on_exactly_too(tmp_path):
    def program(**changes):
        saver = ModelCheckpoint(tmp_path / "theirs", every_n_train_steps=2, save_last=True)
        options = {"callbacks": [saver], "enable_checkpointing": True, **changes.pop("options", {})}
        return Program(steps=8, policy=(), host_options=options, **changes)

    whole = Program(steps=8).run("lightning", tmp_path / "whole")
    with pytest.raises(CrashError):
        program(crash_after=7).run("lightning", tmp_path / "parts")
    resumed = program(options={"checkpoint": "last"}).run("lightning", tmp_path / "parts")
    assert (resumed.seen, resumed.weights()) == (whole.seen[6:], whole.weights())


# The Trainer and Accelerate skip by themselves.


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"per_device_train_batch_size": 1}, "samples in an update: 2 -> 1"),
        ({"data_seed": 7}, "seed of the order: 0 -> 7"),
        ({"ignore_data_skip": True}, "would repeat the start of the epoch"),
    ],
)
def test_a_trainer_that_would_miss_its_place_is_refused(edit, reason, tmp_path):
    Program(steps=2).run("transformers", tmp_path)
    with pytest.raises(errors.ProgramChanged, match=f"data .*{reason}"):
        Program(host_options=edit).run("transformers", tmp_path)


def test_a_trainer_goes_on_in_a_later_pass_over_data_with_no_length(tmp_path):
    usual = Program(host_options={"data": Stream()})
    parts = [replace(usual, steps=steps).run("transformers", tmp_path).seen for steps in (5, 9)]
    assert parts[1] == [[2, 3], [4, 5], [6, 7], [0, 1]]


def masking(samples):
    return {"x": torch.stack([each["x"] + 8 * torch.randint(8, ()) for each in samples])}


BY_LENGTH = {
    "train_sampling_strategy": "group_by_length",
    "data": [each | {"input_ids": [0]} for each in SAMPLES],
    "remove_unused_columns": False,
}
TRAINERS = {
    "grouped by length": BY_LENGTH,
    "shuffled": {},
    "not seedable": {"accelerator_config": {"use_seedable_sampler": False}},
    "accumulating": BY_LENGTH
    | {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1},
}


@pytest.mark.parametrize("kind", [long_unless("length" in each, each) for each in TRAINERS])
def test_a_broken_trainer_has_the_order_and_the_noise_of_an_unbroken_one(kind, tmp_path):
    every_step = (policies.keep_latest(ft.every(steps=1)),)
    options = TRAINERS[kind] | {"collator": masking}
    usual = Program(steps=9, policy=every_step, host_options=options)
    whole, seen = replace(usual).run("transformers", tmp_path / "whole"), []
    for step in (1, 4, 6, 7):  # a first batch, an epoch's end, and both before an epoch's last
        with pytest.raises(CrashError):
            (crashed := replace(usual, crash_after=step)).run("transformers", tmp_path / "parts")
        seen += crashed.seen
    last = replace(usual).run("transformers", tmp_path / "parts")
    assert (seen + last.seen, last.weights()) == (whole.seen, whole.weights())


@pytest.mark.long
def test_a_trainer_with_workers_that_groups_by_length_sees_each_sample_once(tmp_path):
    usual = Program(host_options=BY_LENGTH | {"collator": masking, "dataloader_num_workers": 1})
    parts = [replace(usual, steps=steps).run("transformers", tmp_path).seen for steps in (6, 8)]
    assert samples_of(parts[0][4:] + parts[1]) == [*range(8)]


@pytest.mark.long
def test_a_trainer_trains_as_it_would_alone(tmp_path):
    def take_it_out(program, trainer):
        trainer.remove_callback(program.embedding)

    usual = Program(steps=99, host_options=BY_LENGTH | {"collator": masking, "max_steps": 9})
    alone = replace(usual, customise=take_it_out).run("transformers", tmp_path / "alone")
    assert replace(usual).run("transformers", tmp_path / "run").seen == alone.seen


def test_a_trainer_whose_sampler_has_another_order_is_refused_before_a_step(tmp_path):
    def start(seed, steps, **options):
        def give_sampler(program, trainer):
            trainer._get_train_sampler = lambda data: unseeded(seed).sampler

        program = Program(steps=steps, customise=give_sampler, options=options)
        return program.run("transformers", tmp_path).seen

    first = start(0, 2)
    with pytest.raises(errors.DataError, match=r'(?s)another order now.*accept=\["data"\]'):
        start(1, 4)
    assert samples_of(first + start(0, 3)) == sorted(unseeded(0).sampler[:6])
    assert start(1, 4, accept=["data"]) == [unseeded(1).sampler[6:]]


def on_two_ranks(root):
    """For each host, the batches of an unbroken epoch and of one with two restarts."""
    join_as_a_launcher_would()
    one_each = {"collator": masking, "per_device_train_batch_size": 1}
    programs = {
        "lightning": Program(loader=lambda: DataLoader(Noisy(), shuffle=True)),
        "ignite": Program(loader=lambda: DataLoader(Noisy(), sampler=DistributedSampler(SAMPLES))),
        "transformers": Program(host_options=BY_LENGTH | one_each),
    }
    programs["ignite"].settings = {"lr": 0.0}  # since nothing averages its gradients
    return {
        host: [
            [batch for n in stops for batch in replace(each, steps=n).run(host, folder).seen]
            for stops, folder in (((4,), root / f"{host}-whole"), ((1, 3, 4), root / host))
        ]
        for host, each in programs.items()
    }


@pytest.mark.long
def test_two_ranks_see_each_sample_once_with_the_noise_of_an_unbroken_run(tmp_path):
    first, second = run_ranks(on_two_ranks, 2, tmp_path, timeout=400)
    for host in ("lightning", "ignite", "transformers"):
        assert (first[host][1], second[host][1]) == (first[host][0], second[host][0])
        assert samples_of(first[host][1] + second[host][1]) == [*range(8)]


def with_a_prepared_loader(folder, steps, *, skips=True, is_seedable=True, is_prepared=True):
    torch.manual_seed(0)
    configuration = DataLoaderConfiguration(use_seedable_sampler=is_seedable)
    accelerator, seen = Accelerator(cpu=True, dataloader_config=configuration), []
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1)), DataLoader(range(8), 2, True)
    loader = accelerator.prepare(loader) if is_prepared else loader
    policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=steps))
    with Runner(accelerator, policy, folder, objects={"model": model}, trackers=[]) as runner:
        state = runner.start()
        while not state.stopped:
            is_prepared and loader.set_epoch(state.epoch)
            for batch in accelerator.skip_first_batches(loader, state.batch) if skips else loader:
                seen.append(batch.tolist())
                if (state := runner.step(state)).stopped:
                    break
            else:
                state = runner.dispatch(state, ft.EpochEnded())
        runner.finish(state)
    return seen


def test_accelerates_loop_that_skips_in_a_seedable_order_sees_each_sample_once(tmp_path):
    seen = with_a_prepared_loader(tmp_path, 6) + with_a_prepared_loader(tmp_path, 8)
    assert samples_of(seen[4:]) == [*range(8)] and seen[4:] != seen[:4]


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"skips": False}, "reads its loader from the start"),
        ({"is_seedable": False}, "has another order now"),
        ({"is_prepared": False, "skips": False}, "no feed goes on from there"),
    ],
)
def test_accelerates_loop_that_misses_its_place_is_refused(mistake, reason, tmp_path):
    with_a_prepared_loader(tmp_path, 6, **mistake)
    with pytest.raises(errors.FunctrainError, match=f'(?s){reason}.*accept=\\["data"\\]'):
        with_a_prepared_loader(tmp_path, 8, **mistake)
    assert ft.read_state(tmp_path).step == 6
