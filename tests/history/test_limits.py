"""A log past a stated limit is refused with its cause, before much of it is in memory."""

import json
import tracemalloc

import pytest

import functrain as ft
from functrain import history
from functrain.errors import HistoryError
from functrain.trackers import TensorBoard

MIB = 1 << 20


def record(keys, first=0, axis="step"):
    return json.dumps({axis: 1, **{f"k{first + n}": 1 for n in range(keys)}}) + "\n"


def table(columns, first=0):
    names = ",".join(f"k{first + n}" for n in range(columns))
    return f"step,{names}\n{first}{',1' * columns}\n"


# Each is followed by a hole of a GiB, which only a reader that has gone too far would meet.
PAST_A_LIMIT = {
    "line.csv": (lambda: "step,loss\n1,2\n", "line 3: this line is longer"),
    "line.jsonl": (lambda: '{"step": 1, "a": "' + "x" * 2 * MIB, "line 1: this line is longer"),
    "title.csv": (lambda: ("a," * 400_000 + "\n") * 9, "no header"),
    "nesting.json": (lambda: "[" * 100_000, "nests too deeply"),
    "nesting.jsonl": (lambda: record(1) + '{"a":' * 100_000 + "\n", "line 2: this JSON nests"),
    "zeros.json": (lambda: "", "not valid JSON"),
    "keys.jsonl": (lambda: record(9000) + record(9000, 9000), "line 2: .* 10,000 keys"),
    "name.jsonl": (lambda: f'{{"{"p" * 500_000}": {record(9000).strip()}}}\n', "than 4,096"),
    "events.tfevents": (lambda: "", "damaged"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_huge_log_is_refused_in_little_memory(tmp_path, name):
    content, message = PAST_A_LIMIT[name]
    with (tmp_path / name).open("w") as file:
        file.write(content())
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(HistoryError, match=message):
            history.read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        table,
        lambda count: table(5000) + table(count - 5000, 5000),
        lambda count: "step,k0\n1,1" + "," * (count - 1) + "\n",
        record,
        lambda count: record(1) * 2000 + record(count),
        lambda count: f"[{record(count, axis='epoch')}]",
    ],
    ids=["header", "two headers", "row", "line", "last line", "list"],
)
def test_the_limit_on_columns_counts_the_steps_and_holds_on_every_line(tmp_path, content):
    (path := tmp_path / "log").write_text(content(9999))
    assert history.read(path).curve("k0")[1][-1] == 1
    path.write_text(content(10_000))
    with pytest.raises(HistoryError, match="more than 10,000"):
        history.read(path)


@pytest.mark.parametrize("cut", range(0, 48, 5))
def test_a_large_state_opens_wherever_its_first_part_ends(tmp_path, cut):
    entry = '{"step": 1, "a": -Infinity, "b": "\\u00e9", "eval_loss": 5e-1}'
    (tmp_path / "trainer_state.json").write_text(f"[{' ' * (MIB - 12 - cut)}{entry}]")
    assert list(history.read(tmp_path).curve("eval_loss")[1]) == [0.5]


def test_a_number_that_was_logged_beside_something_large_is_found(tmp_path):
    with ft.Runner(ft.chain(), tmp_path, trackers=[TensorBoard()]) as runner:
        state = runner.step(runner.start())
        runner.log({"score": 0.5, "sample": "x" * 2 * MIB})
        runner.finish(state)
    assert list(history.read(tmp_path / "tensorboard").curve("score")[1]) == [0.5]
