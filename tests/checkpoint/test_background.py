import threading
from math import nan

import pytest
import torch

import functrain as ft
from functrain import policies
from functrain.checkpoint.catalog import Catalog
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError
from functrain.serialization import snapshot
from functrain.serialization.buffers import Buffers
from tests.toy import Toy, steps_on_disk

EACH = ft.every(steps=1)


def test_training_goes_on_while_the_old_values_are_written(tmp_path, monkeypatch):
    go, write = threading.Event(), Catalog.write

    def held_up(self, name, *rest):
        assert name == "step-00000003" or go.wait(30)
        return write(self, name, *rest)

    def after_step(state):
        if state.step == 8:
            assert steps_on_disk_when_settled() == [3]  # nothing is deleted before the commit
            go.set()

    def steps_on_disk_when_settled():
        return [each.state.step for each in Catalog(tmp_path).facts().own()]

    monkeypatch.setattr(Catalog, "write", held_up)
    toy = Toy(tmp_path, policies.keep_latest(ft.every(steps=3)), background=True)
    toy.run(8, finish=False, after_step=after_step)
    assert (ft.load_weights(tmp_path, toy.model, "latest").step, toy.weight) == (6, 6)
    assert steps_on_disk(tmp_path) == [6]


@pytest.mark.parametrize("steps", [2, 50])
def test_a_failure_reaches_the_loop_and_no_table_entry_lacks_its_file(tmp_path, monkeypatch, steps):
    publish = Catalog.publish

    def full_disk(self, manifest, make_way):
        if manifest.state.step == 2:
            raise OSError(28, "No space left on device")
        publish(self, manifest, make_way)

    monkeypatch.setattr(Catalog, "publish", full_disk)
    with pytest.raises(CheckpointError, match=r"step-00000002.*No space left"):
        Toy(tmp_path, policies.keep_latest(EACH), background=True).run(steps, finish=False)
    assert (steps_on_disk(tmp_path), ft.read_state(tmp_path).checkpoints) == (
        [1],
        {"step-00000001"},
    )


def test_a_rollback_waits_for_the_save_in_flight(tmp_path):
    toy = Toy(tmp_path, policies.recover(ft.every(steps=100)), background=True)
    toy.run(1, losses={1: nan})
    assert toy.weight == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_buffers_are_reused_and_pinned_for_a_gpu(device):
    objects, buffers = {"model": torch.nn.Linear(2, 2, device=device)}, Buffers()
    first, second = (
        buffers.copy(snapshot.take(objects, "weights", Ranks())).files["model.safetensors"][
            "weight"
        ]
        for _ in range(2)
    )
    assert first.data_ptr() == second.data_ptr()
    assert first.tolist() == objects["model"].weight.tolist()
    assert first.is_pinned() == (device == "cuda")
