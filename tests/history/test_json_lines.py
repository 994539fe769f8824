import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import history, policies
from functrain.errors import HistoryError

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def lines(*records):
    return "".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records)


def read(content, name="val_loss", file="log.txt", **options):
    """The curve as {step: value}, and the notes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        recording = history.read(path, **options)
        return dict(zip(*recording.curve(name), strict=True)), recording.notes


def two(*, step="step", **others):
    return lines(*({**others, step: n, "val_loss": v} for n, v in ((1, 0.75), (2, 0.5))))


FORMS = {
    "LLaMA-Factory": two(step="current_steps", total_steps=50, epoch=0.2, elapsed_time="0:01"),
    "DETR": two(step="epoch", test_coco_eval_bbox=[0.1, 0.2]),
    "detectron2": two(step="iteration"),
    "Ray Tune": two(step="training_iteration", done=False, config={"steps": 9, "lr": 0.1}),
    "W&B": two(step="_step"),
    "W&B with a step of the trainer's": lines(
        {"_step": 0, "trainer/global_step": 1, "val_loss": 0.75},
        {"_step": 7, "trainer/global_step": 2, "val_loss": 0.5},
    ),
    "numbers as text": lines(
        {"num_updates": "1", "val_loss": "0.75"}, {"num_updates": "2", "val_loss": "0.5"}
    ),
    "a key that the journal has too": two(event="eval"),
    "a setting called steps": two(step="epoch", steps=500),
    "seconds a step": lines(
        {"time": {"step": 0.3}, "epoch": 1, "val_loss": 0.75},
        {"time": {"step": 0.4}, "epoch": 2, "val_loss": 0.5},
    ),
    "settings first": lines({"steps": 100, "epochs": 2, "seed": 1}) + two(step="iter"),
    "a title, comments and nulls": "Run 7\n\n" + two() + '# done\n{"step": 3, "val_loss": null}',
    "a resume": lines({"step": 1, "val_loss": 9}, {"step": 2, "val_loss": 9}) + "\ufeff" + two(),
    "a torn last line": two() + '{"step": 3, "val_loss": 0.',
    "one list": '[{"epoch": 1, "val_loss": 0.75},\n{"epoch": 2, "val_loss": 0.5}]',
    "as Windows saves it": two().replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_other_forms_give_the_clean_curve(content):
    assert read(content)[0] == {1: 0.75, 2: 0.5}


@pytest.mark.parametrize("file", ["a.jsonl", "a.json", "a.csv", "trainer_state.json", "a"])
def test_the_name_of_the_file_does_not_matter(file):
    assert read(two(), file=file) == ({1: 0.75, 2: 0.5}, [])


def test_groups_are_named_with_slashes_and_any_key_can_number_the_lines():
    content = lines({"step": 1, "tokens": 4096, "val": {"loss": 0.5}})
    assert read(content, "val/loss", step_column="Tokens")[0] == {4096: 0.5}


def test_a_line_with_no_step_is_left_out_with_a_note():
    curve, notes = read(two() + lines({"val_loss": 0.1}))
    assert (curve, notes) == (
        {1: 0.75, 2: 0.5},
        ["1 record with no 'step', from line 3 on, is left out."],
    )


def mmengine(step_of_evaluation):
    for epoch, score in enumerate([50, 70, 60, 65], 1):
        for step in (10 * epoch - 5, 10 * epoch):
            yield {"loss": 1 / step, "epoch": epoch, "iter": step, "step": step}
        yield {"accuracy": score, "step": step_of_evaluation(epoch)}


@pytest.mark.parametrize(("unit", "size"), [("epoch", 1), ("step", 10)])
def test_mmengine_is_read_in_the_unit_of_its_evaluations(tmp_path, unit, size):
    (tmp_path / "vis_data").mkdir()
    (tmp_path / "vis_data/scalars.json").write_text(lines(*mmengine(lambda epoch: epoch * size)))
    recording = history.read(tmp_path)
    policy = policies.early_stop(ft.Monitor("accuracy", mode="max"), patience=1)
    result = history.replay(policy, recording)
    assert (recording.unit, result.stopped_step, result.steps_saved) == (unit, 3 * size, size)
    assert dict(zip(*recording.curve("loss"), strict=True))[2 * size] == 1 / 20


REFUSED = [
    (lines({"round": 1, "val_loss": 1}), "no key called step or epoch.* It has: round, val_loss"),
    (two() + '{"step": 3, "val_l' + two(), "line 3: this line is not one JSON object"),
    (two() + '{"step": 3, "val_loss": 1,}', "line 3: this line is not one JSON object"),
    ('[{"iter": 1}, {"iter": 2, "val_loss": "low"}]', "entry 2: 'val_loss' is 'low'"),
    (two() + lines({"step": 2.5}), "line 3: the step 2.5 must be a whole number"),
    (two() + lines({"step": "last"}), "line 3: the step 'last' is not a number"),
    (two() + lines({"step": 3, "val_loss": True}), "line 3: 'val_loss' is True, which is not a"),
    (two(split="a") + two(split="b"), "line 3: .* another split, run or metric"),
    (two(epoch=1) + two(epoch=2), "line 3: .* --step-column epoch"),
    (
        lines(*({"step": n, "loss": 1} for n in range(3)), {"epoch": 1, "val_loss": 1}),
        "line 4: 'val_loss' is only in records with no 'step'",
    ),
    (two() + '{"a":' * 100_000 + "\n", "line 3: this JSON nests too deeply"),
    (lines(*({"step": n, str(n): 1} for n in range(10_002))), "more than 10,000 keys"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_is_ambiguous_is_refused_with_its_line_and_cause(content, message):
    with pytest.raises(HistoryError, match=message):
        read(content)


keys = st.sampled_from(["step", "epoch", "val_loss", "mode", "_step", ""])
values = st.sampled_from([None, True, 0, 1, 2, 2.5, -1, float("nan"), 10**400, "x", [], {"": 1}])


@seeded
@given(st.lists(st.dictionaries(keys, values), max_size=5))
def test_arbitrary_objects_give_a_result_or_our_error(records):
    try:
        curve, _ = read(lines(*records))
    except HistoryError as error:
        assert "log.txt" in str(error)
    else:
        assert list(curve) == sorted(curve)


@pytest.mark.parametrize(
    "name", ["log.csv", "trainer_state.json", "journal.jsonl", "events.out.tfevents.1.host"]
)
def test_a_git_lfs_pointer_is_called_what_it_is(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"
    (tmp_path / name).write_text(pointer)
    with pytest.raises(HistoryError, match=r"a Git LFS pointer .*git lfs pull"):
        history.read(tmp_path)
