import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import history, policies
from functrain.errors import HistoryError

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
NAN = "nan"


def read(content, name="val_loss", **options):
    """The curve as {step: value}, and the notes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        recording = history.read(path, **options)
        steps, values = recording.curve(name)
    points = zip(steps, values, strict=True)
    return {recording.label(s): NAN if math.isnan(v) else v for s, v in points}, recording.notes


@st.composite
def logs(draw):
    """A curve, and a file that holds it in any mix of the forms that people have."""

    def maybe():
        return draw(st.booleans())

    scores = draw(st.lists(st.integers(0, 9999).map(lambda n: n / 1000), min_size=2, max_size=7))
    if maybe():
        scores.append(NAN)
    axis, stride = draw(st.sampled_from([("step", 50), ("epoch", 1), ("epoch", 0.25)]))
    first = draw(st.integers(0, 1))
    curve = {(first + index) * stride: score for index, score in enumerate(scores)}

    points = list(curve.items())
    if maybe():  # records from before a crash, which the resumed run made again
        resume = draw(st.integers(0, len(points) - 1))
        stale = [(step, -1.5) for step, _ in points[resume : resume + draw(st.integers(1, 3))]]
        points[resume:resume] = stale
    rows = []
    is_sparse = maybe()
    for step, score in points:
        training, validation = {axis: step, "loss": 0.625}, {axis: step, "val_loss": score}
        rows += [training, validation] if is_sparse else [training | validation]

    delimiter = draw(st.sampled_from([",", "\t", ";"]))
    mark = "," if delimiter == ";" and maybe() else "."
    columns = draw(st.permutations([axis, "loss", "val_loss"]))
    case, pad = draw(st.sampled_from([str, str.upper, str.title])), "  " * maybe()
    quote = '"' * maybe()
    header = delimiter.join(f"{pad}{quote}{case(name)}{quote}" for name in columns)
    lines = [
        delimiter.join(
            f"{pad}{quote}{row.get(name, '')}{quote}".replace(".", mark) for name in columns
        )
        for row in rows
    ]
    for extra in draw(st.lists(st.sampled_from(["", "  ", delimiter * 2, header]), max_size=3)):
        lines.insert(draw(st.integers(0, len(lines))), extra)
    titles = ["Loss by epoch", "Run 7, epoch, and so on", "exported: today", f"Results{delimiter}"]
    lines = [*draw(st.lists(st.sampled_from(titles), max_size=2)), header, *lines]

    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = newline.join(lines) + newline
    if maybe():  # torn before its last cell
        torn = delimiter.join(["9000", "9000"])
        text += torn[: draw(st.integers(1, len(torn)))]
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]))
    return curve, text.encode(encoding)


@seeded
@given(logs())
def test_every_mix_of_forms_gives_the_clean_curve(log):
    curve, content = log
    assert read(content)[0] == curve


def result_or_our_error(content):
    policy = policies.early_stop(ft.Monitor("val_loss", mode="min"), patience=2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_bytes(content)
        try:
            steps, _ = history.read(path).curve("val_loss")
            if steps[-1] < 10_000:
                history.replay(policy, path)
        except HistoryError as error:
            assert str(error).startswith(str(path))
        else:
            assert list(steps) == sorted(set(steps))


PIECES = ["step", "epoch", "val_loss", "phase", *',;\t|\n\r" #0123.-e%\0\ufeff\u00b2\u0663', "nan"]


@seeded
@given(st.binary(max_size=200))
def test_arbitrary_bytes_give_a_result_or_our_error(content):
    result_or_our_error(content)


@seeded
@given(
    st.sampled_from(["", "step,val_loss\n", "val_loss;epoch\n"]), st.lists(st.sampled_from(PIECES))
)
def test_arbitrary_table_like_text_gives_a_result_or_our_error(header, pieces):
    result_or_our_error((header + "".join(pieces)).encode())


@seeded
@given(logs(), st.floats(0, 1), st.integers(0, 5), st.binary(max_size=3))
def test_a_log_with_any_bytes_in_it_gives_a_result_or_our_error(log, place, length, junk):
    content = log[1]
    start = int(place * len(content))
    result_or_our_error(content[:start] + junk + content[start + length :])


@seeded
@given(st.lists(st.floats(0.1, 9).map("{:.6f}".format), min_size=4, max_size=6), st.integers(1, 11))
def test_a_cut_anywhere_in_the_last_line_is_dropped_or_noted(cells, kept):
    *lines, last = (f"{step},{cell}" for step, cell in enumerate(cells, 1))
    curve, notes = read("\n".join(["step,val_loss", *lines, last[:kept]]))
    whole = {step: float(cell) for step, cell in enumerate(cells, 1)}
    if kept >= len(last):
        assert (curve, notes) == (whole, [])
    else:
        assert f"Line {len(cells) + 1}" in notes[0]
        if curve.pop(len(cells), None) is not None:
            assert f"{last[2:kept]}, is taken as whole" in notes[0]
        assert curve == {step: whole[step] for step in range(1, len(cells))}


FORMS = {
    "no last line end": "step,val_loss\n1,0.75\n2,0.5",
    "spaces": "step  val_loss\n   1      0.75\n   2       0.5\n",
    "markdown": "| step | val loss |\n|---|:--:|\n| 1 | 0.75 |\n| 2 | 0.5 |\n",
    "numpy": "# step,val_loss\n1.0e+00,7.5e-01\n# resumed\n2.0e+00,5e-01\n",
    "pandas index": ",step,val_loss\n0,1,0.75\n1,2,0.5\n",
    "only a pandas index": ",loss,val_loss\n1,3,0.75\n2,,0.5\n",
    "an index from R, joined": '"","val_loss"\n"1",0.75\n"","val_loss"\n"2",0.5\n',
    "an index that pandas read back": "Run 7\nUnnamed: 0;val_loss\n1;0,75\n2;0,5\n",
    "stable-baselines3": "time/iterations,time/total_timesteps,val_loss\n,1,0.75\n7,2,0.5\n",
    "a step in a group": ",train/epoch,train/global_step,val_loss\n0,0.1,1,0.75\n1,0.2,2,0.5\n",
    "an epoch before a rarer step": "time/step,epoch,val_loss\n0.3,1,0.75\n0.3,2,0.5\n",
    "a short last number": "step,val_loss\n1,0.7500\n1,0.7500\n2,0.5",
    "excel hint": "sep=;\nstep;val_loss\n1;0,75\n2;0,5\n",
    "quoted decimal commas": 'step,val_loss\n1,"0,75"\n2,"0,5"\n',
    "per cent": "step,val_loss\n1,75%\n2,50 %\n",
    "newest first": "step,val_loss\n2,0.5\n1,0.75\n",
    "text cells": 'step,note,val_loss\n1,"a,\nb",0.75\n2,5" disk\0,0.5\n',
    "a line break in the first row": 'step\tnote\tval_loss\n1\t"a b\nc"\t0.75\n2\t\t0.5\n',
    "training, then validation": "step,loss,val_loss\n1,3,\n2,2,\n3,1,\n1,,0.75\n2,,0.5\n",
    "joined files": "step,val_loss\n1,0.75\n\ufeffVal_Loss,lr,Step\n0.5,0.1,2\n",
    "trimmed empty cells": "step\tval_loss\tlr\n1\t0.75\n1\t\t0.1\n2\t0.5\n3\n",
    "Keras skips a validation": "epoch,loss,val_loss\r\r\n0,3,NA\r\r\n1,2,0.75\r\r\n2,1,0.5\r\r\n",
    "NaN for empty": "step,loss,val_loss\n1,3,NaN\n1,NaN,0.75\n2,2,NaN\n2,NaN,0.5\n",
    "a resume that is not yet as far": "step,val_loss\n1,0.75\n2,9\n3,9\n4,9\n2,0.5\n",
    "zeros after a crash": "step,val_loss\n1,0.75\n2,0.5\n\0\0\0\0",
    "torn in a quote": 'step,val_loss\n1,0.75\n2,0.5\n3,"0.',
    "torn after the mark": "step,val_loss\n1,0.75\n2,0.5\n3,0.",
    "torn before the mark": "step,val_loss\n1,0.75\n2,0.5\n3,0",
    "torn in the step": "val_loss,step\n0.75,001\n0.5,002\n0.1,00",
    "Windows-1252": "Résumé\nstep,val_loss\n1,0.75\n2,0.5\n".encode("cp1252"),
    "Windows-1252 in a cell": "step;val_loss\n1;0,75\n2;0,5\n1\xa0000;—\n".encode("cp1252"),
    "a stray byte after a BOM": b"\xef\xbb\xbfstep,val_loss,note\n1,0.75,\xe9 \n2,0.5,\n",
    "UTF-16 torn in a character": "step,val_loss\n1,0.75\n2,0.5\n3,".encode("utf-16")[:-1],
    "UTF-32 torn in a character": "step,val_loss\n1,0.75\n2,0.5\n3,".encode("utf-32")[:-1],
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_other_forms_give_the_clean_curve(content):
    assert read(content)[0] == {1: 0.75, 2: 0.5}


@pytest.mark.parametrize(
    "content",
    [
        'step,val_loss\n"1,000",1.125\n"2,000","1,234.5"\n',
        "step;val_loss\n1.000;1,125\n2.000;1.234,5\n",
        "step\tval_loss\n1\u00a0000\t1,1250\n2\u00a0000\t1\u00a0234,5\n",
    ],
)
def test_thousands_separators_are_read_where_there_is_no_doubt(content):
    assert read(content)[0] == {1000: 1.125, 2000: 1234.5}


def test_an_ultralytics_log_is_read_by_its_padded_names():
    content = (
        "   epoch,  train/box_loss, metrics/mAP50(B)\n       1,  1.2,   0.31\n       2, 1, 0.42\n"
    )
    assert read(content, "metrics/mAP50(B)") == ({1: 0.31, 2: 0.42}, [])


def test_a_torn_step_is_not_taken_for_a_resume():
    assert read("val_loss,step\n1,10\n2,50\n3,90\n4,10")[0] == {10: 1, 50: 2, 90: 3}


@pytest.mark.parametrize("cell", ["3", "3.1234", "3.1234e", "3.1234e-", "3.1234e-0"])
def test_a_number_torn_before_the_end_of_its_exponent_is_left_out(cell):
    curve, notes = read(f"step,val_loss\n1,5.1234e-05\n2,{cell}")
    assert (curve, notes) == ({1: 5.1234e-05}, ["Line 3 looks cut short, and is left out."])


def test_a_split_column_is_harmless_where_each_metric_has_its_own_column():
    content = "step,split,loss,val_loss\n1,train,9,\n2,val,,0.5\n3,train,8,\n4,val,,0.25\n"
    assert read(content) == ({2: 0.5, 4: 0.25}, [])


def test_a_nan_among_scores_is_a_score():
    assert read("step,loss,val_loss\n1,1,.5\n2,1,nan\n3,1,.6\n")[0] == {1: 0.5, 2: NAN, 3: 0.6}


def test_a_resume_at_other_steps_drops_what_it_replaces_and_says_so():
    curve, (note,) = read("step,val_loss\n10,1\n20,9\n30,9\n15,2\n25,3\n35,4\n")
    assert curve == {10: 1, 15: 2, 25: 3, 35: 4}
    assert "goes back to step 15" in note
    assert "drops 2 earlier ones" in note


def test_any_column_can_number_the_rows():
    assert read("tokens,val_loss\n1e12,0.5\n", step_column="Tokens")[0] == {10**12: 0.5}


REFUSED = [
    ("", "log.csv: this file is empty"),
    ("step,val_loss\n", "line 1: no complete row"),
    ("loss,val_loss\n1,2\n", "line 1: no header .* --step-column"),
    (",val_loss\n0,1\n1,1\n0,1\n1,1\n", "line 4: the nameless first column starts again"),
    (",val_loss\n0,1\n,1\n2,1\n", "line 3: the nameless_index '' is empty"),
    ("step,val_acc\n1,2\n", "no metric 'val_loss' .* It has: val_acc"),
    ("step,val_loss,loss\n1,,2\n", "'val_loss' has no value"),
    ("step,val_loss,val_loss\n1,2,3\n", "line 1: two columns are called 'val_loss'"),
    ("step,Val Loss,VAL_LOSS\n1,2,3\n", "could be 'Val Loss' or 'VAL_LOSS'"),
    ("step,val_loss\n1,0,5\n2,0,4\n", "line 2: the header has 2 columns, and this row has 3"),
    ("step,loss,val_loss\n1,1,1\n2,0.5\n3,1,1\n", "line 3: the header has 3 columns"),
    ("step loss val_loss\n1 1 1\n2 0.5\n3 1\n4 1 1\n", "line 3: .* Write - in an empty cell"),
    ('step,val_loss\n1,"1,234"\n2,0.5\n', "line 2: '1,234' .* could be 1.234 or 1234"),
    ("step;val_loss\n1;0,5\n2;1.234\n", "line 3: '1.234' .* could be 1.234 or 1234"),
    ("step,day,val_loss\n1,Mon,#DIV/0!\n2,Tue,1\n", "line 2: '#DIV/0!' in the column 'val_loss'"),
    ("val_loss,step\n1,1\n#DIV/0!,2\n1,3\n", "line 3: '#DIV/0!'"),
    ("step,val/loss,train/val_loss\n1,2,3\n", "no metric 'val_loss'"),
    ("step,val_loss\n1,1\nmean,1\n", "line 3: the step 'mean' is not a number"),
    ("step,val_loss\n1,1\n,1\n", "line 3: the step '' is empty"),
    ("step,val_loss\n1.5,1\n", "line 2: the step '1.5' must be a whole number"),
    ("step,val_loss\n-1,1\n", "line 2: the step '-1' must be"),
    ("step,val_loss\n9007199254740993,1\n", "line 2: .* below 2\\*\\*53"),
    ("step,val_loss\n1,1\n10,1\n2,1\n3,1\n", "line 4: .* a resume or rows out of order"),
    ("epoch,step,val_loss\n0,1,1\n0,2,1\n1,1,1\n", "line 4: .* --step-column epoch"),
    ("step,split,val_loss\n1,train,1\n2,val,1\n3,train,1\n", "line 3: .* training and evaluation"),
    ("step,key,val_loss\n1,valid_ce,1\n2,ce,1\n", "line 3: .* training and evaluation"),
    ("step,fold,val_loss\n1,0,1\n2,0,1\n1,1,1\n", "line 4: .* another split, run or metric"),
    ('step,note,val_loss\n1,"oops,1\n2,,1\n', "line 2: a quote opens on this line"),
    ("step,val_loss\n1," + "1" * 2**20 + "\n", "line 2: this line is longer than 1,048,576"),
    ("step" + ",x" * 10_000 + "\n1,1\n", "line 1: this table has more than 10,000 columns"),
    (b"PK\x03\x04....", "a zip archive"),
    (bytes(range(256)), "not a text file"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_is_ambiguous_is_refused_with_its_line_and_cause(content, message):
    with pytest.raises(HistoryError, match=message):
        read(content)
