import json
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from functrain import history
from functrain.errors import HistoryError

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def read(content, name="eval_loss"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trainer_state.json")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dict(zip(*history.read(path).curve(name), strict=True))


def state(*entries, **options):
    return json.dumps({"epoch": 1, "log_history": entries, "trial": {"a": [None]}}, **options)


@seeded
@given(
    scores=st.lists(st.floats(allow_nan=False), min_size=1, max_size=6),
    indent=st.sampled_from([None, 2, "\t"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    resumed=st.booleans(),
)
def test_every_form_gives_the_clean_curve(scores, indent, newline, encoding, resumed):
    curve = {10 * number: score for number, score in enumerate(scores, 1)}
    entries = [{"step": step, "eval_loss": -7} for step in curve if resumed]
    for step, score in curve.items():
        entries += [
            {"step": step, "loss": 1, "epoch": step / 40},
            {"eval_loss": score, "step": step},
        ]
    assert read(state(*entries, indent=indent).replace("\n", newline).encode(encoding)) == curve


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["step", "epoch", "eval_loss", "log_history", ""]), inner)
    ),
    max_leaves=8,
)


@seeded
@given(st.binary(max_size=60) | json_values.map(json.dumps) | json_values.map(state))
def test_arbitrary_bytes_and_json_give_a_result_or_our_error(content):
    try:
        curve = read(content)
    except HistoryError as error:
        assert "trainer_state.json" in str(error)
    else:
        assert list(curve) == sorted(curve)


def test_a_file_cut_anywhere_is_refused():
    text = state({"step": 1, "eval_loss": 0.25})
    for length in range(len(text)):
        with pytest.raises(HistoryError, match=r"trainer_state\.json, line 1"):
            read(text[:length])


def test_a_long_history_is_read_whole_and_a_bad_entry_is_named():
    entries = [{"step": step, "eval_loss": step, "note": "x" * 1000} for step in range(1, 5001)]
    assert read(state(*entries, indent=1)) == {step: step for step in range(1, 5001)}
    with pytest.raises(HistoryError, match=r"log_history\[5000\]: each entry"):
        read(state(*entries, {}, indent=1))


def test_the_history_may_stand_alone_and_have_nan():
    assert math.isnan(read('[{"step": 3, "eval_loss": NaN}]')[3])


def test_the_newest_checkpoint_stands_for_a_run_with_no_state_of_its_own(tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint-{step}").mkdir()
        path = tmp_path / f"checkpoint-{step}" / "trainer_state.json"
        path.write_text(state({"step": step, "eval_loss": 1}))
    assert history.read(tmp_path).last_step == 10


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "trainer_state.json").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(HistoryError, match="larger than 2 GiB"):
        history.read(tmp_path)


def test_a_stray_byte_in_a_string_does_no_harm():
    assert read(b'{"run": "\xe9\x81", "log_history": [{"step": 1, "eval_loss": 2}]}') == {1: 2}


REFUSED = [
    ('{"a": 1}', "no 'log_history'"),
    ('{"log_history": 3}', "must be one list"),
    ("[]\n[]", "line 2: this is not valid JSON: Extra data"),
    ('[\n{"step": 1.5, "eval_loss": 1}]', r"log_history\[0\]: the step 1.5"),
    ('[\n{"step": 1, "eval_loss": [1]}]', r"log_history\[0\]: 'eval_loss' is .* not a number"),
    ('{"log_history": [\n{"step": 1', "line 2: the JSON ends early"),
    (" ", "this file is empty"),
    ("[" * 1_000_000, "nests too deeply"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_cannot_be_read_is_refused_with_its_cause(content, message):
    with pytest.raises(HistoryError, match=message):
        read(content)
