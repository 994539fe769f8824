import dataclasses
from collections import deque
from random import Random

import numpy as np
import pytest
import torch
from torch import nn

import functrain as ft
from tests.checkpoint.programs import Box as Plain
from tests.checkpoint.programs import resume, save

HOLDERS = {"object": (Plain, "content"), "box": (ft.Box, "value")}


def again(folder, value, kind):
    make, attribute = HOLDERS[kind]
    save(folder, it=make(value))
    resume(folder, it=(holder := make()))
    return getattr(holder, attribute)


def draw_view(random, buffer):
    for _ in range(random.randrange(4)):
        is_array = isinstance(buffer, np.ndarray)
        match random.choice(["slice", "turn", "cross", "odd"]):
            case "slice":
                buffer = buffer[random.randrange(len(buffer)) :: random.choice([1, 2])]
            case "turn":
                buffer = buffer.swapaxes(0, 1)
            case "cross" if not is_array:
                buffer = buffer.numpy()
            case "odd":
                buffer = buffer[::-1] if is_array else buffer[:1].expand(3, -1)
    return buffer


def drawn(seed):
    random = Random(seed)
    buffers = [torch.arange(24.0).view(4, 6), torch.arange(12, dtype=torch.int16).view(3, 4)]
    views = [draw_view(random, random.choice(buffers)) for _ in range(5)]
    return {"z": (views[0], deque(views[1:3])), 3: views[3:], "a": buffers[: random.randrange(3)]}


def arrays_in(state):
    return [state["z"][0], *state["z"][1], *state[3], *state["a"]]


def after_each_write(arrays, writable):
    seen = [each.tolist() for each in arrays]
    for number in writable:
        arrays[number][-1, -1] = -number
        seen += [(type(each), each.dtype, each.tolist()) for each in arrays]
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_a_write_reaches_the_same_views_as_before(tmp_path, seed):
    loaded = arrays_in(again(tmp_path, drawn(seed), ["object", "box"][seed % 2]))
    first = arrays_in(drawn(seed))
    strides = [each.strides if isinstance(each, np.ndarray) else each.stride() for each in first]
    writable = [number for number, each in enumerate(strides) if all(each)]
    assert after_each_write(loaded, writable) == after_each_write(first, writable)


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_container_under_two_names_is_one(tmp_path, kind):
    table = np.zeros(2)
    episode = {"rewards": [1.0], "table": table}
    value = {"now": episode, "all": [{"rewards": [1.0]}, (episode,)], "table": table}
    loaded = again(tmp_path, value, kind)
    assert loaded["now"] is loaded["all"][1][0] and loaded["table"] is loaded["now"]["table"]
    assert loaded["now"]["rewards"] is not loaded["all"][0]["rewards"]


@dataclasses.dataclass
class Rollout:
    buffer: torch.Tensor
    last: torch.Tensor


def test_a_record_in_a_box_keeps_its_views_and_its_names(tmp_path):
    rollout = Rollout(buffer := torch.zeros(3, 2), buffer[1])
    one, other = again(tmp_path, [rollout, rollout], "box")
    one.last += 1
    assert one is other and one.buffer.sum(1).tolist() == [0, 2, 0]


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_what_a_box_fills_in_place_is_joined_by_what_came_later(tmp_path, zeros):
    def build():
        buffer, episode = zeros((3, 2)), []
        return ft.Box({"row": None, "all": [], "buffer": buffer, "now": episode}), buffer, episode

    box, buffer, episode = build()
    buffer[1] = 5
    episode.append(1)
    box.value.update(row=buffer[1], all=[episode, buffer])
    save(tmp_path, box=box)
    box, buffer, episode = build()
    resume(tmp_path, box=box)
    box.value["row"] += 1
    assert buffer.sum(1).tolist() == [0, 12, 0] and episode == [1]
    assert box.value["all"][0] is box.value["now"] is episode and box.value["all"][1] is buffer


def test_the_rate_finder_puts_back_what_was_shared():
    model, buffer = nn.Linear(1, 1), torch.zeros(2, 2)
    optimizer, replay = torch.optim.SGD(model.parameters()), Plain([buffer, buffer[0]])
    step = ft.train_step(model, lambda model, batch: model(batch).square().sum(), optimizer)
    objects = {"model": model, "optimizer": optimizer, "replay": replay}
    ft.find_lr([torch.ones(1)] * 100, step, objects)
    replay.content[1].add_(1)
    assert replay.content[0].tolist() == [[1, 1], [0, 0]]


def test_a_scripts_record_is_the_same_when_the_script_is_imported(tmp_path):
    in_script, imported = (dataclasses.make_dataclass("Environment", ["seen"]) for _ in range(2))
    in_script.__module__, imported.__module__ = "__main__", "train"
    save(tmp_path, box=ft.Box(in_script(3)))
    in_script.__module__ = "gone"
    resume(tmp_path, box=(box := ft.Box(imported(0))))
    assert box.value == imported(3)
