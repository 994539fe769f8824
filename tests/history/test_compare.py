import json
import shutil
from math import nan

import pytest

import functrain as ft
from functrain import every, history
from functrain import policies as p
from functrain.cli import main
from functrain.errors import HistoryError, RunFolderError
from functrain.history.readers.journal import JournalRecording
from tests.toy import Toy

SCORE = ft.Monitor("score", mode="max")


def toy(folder, rate=1.0, scores=(1, 3, 2, 0), **config):
    stage = ft.chain(p.follow_schedule(lambda _: rate), p.stop_after(steps=8))
    kept = p.evaluate(every(steps=2)), p.keep_top_k(SCORE), p.keep_milestones(every(steps=4))
    config = {"optimizer": {"lr": rate}, "seed": 0, "model": object(), **config}
    return Toy(folder, p.stages({"main": stage}), *kept, scores=scores, config=config)


@pytest.fixture
def runs(tmp_path):
    toy(tmp_path / "runs/a").run(8)
    toy(ft.fork(tmp_path / "runs/a", tmp_path / "runs/sweep/b", at=4), 0.5, [7, 1]).run(8)
    return tmp_path / "runs"


def output(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_row_has_only_what_differs_and_two_runs_say_where_they_part(runs, capsys):
    assert output(capsys, "compare", runs, "--metric", "score") == [
        "run status step stage best score parent optimizer/lr",
        "sweep/b finished 8 main 7 at 6 a at 4 0.5",
        "a finished 8 main 3 at 4 - 1.0",
        "",
        "Their metrics part at step 6:",
        "score 7.0 2.0",
    ]
    found = json.loads(output(capsys, "compare", runs, "--json")[0])
    assert found["parting"] == {"step": 5, "metrics": {"lr": [1.0, 0.5]}}
    assert [run["settings"] for run in found["runs"]] == [{"optimizer/lr": lr} for lr in (1.0, 0.5)]


def test_a_live_run_shows_its_best_so_far_and_a_copy_of_it_is_killed(runs, capsys, monkeypatch):
    def look(state):
        if state.step == 6:
            assert {"Status running", "Stage main"} <= set(output(capsys, "show", runs / "c"))
            assert history.compare(runs / "c").runs[0].status == "running"
            shutil.copytree(runs / "c", runs / "d")

    toy(runs / "c").run(8, after_step=look)
    shown = output(capsys, "show", runs / "d")
    assert shown[0].startswith("Status killed") and any(
        "seconds ago" in x or "second ago" in x for x in shown
    )
    ft.fork(runs / "a", runs / "e", at=4)
    monkeypatch.setattr(JournalRecording, "__init__", None)  # which would read a whole journal
    rows = [(r.name, r.status, r.step, r.best["score"].value) for r in history.compare(runs).runs]
    assert rows[2:4] == [("d", "killed", 6, 3), ("e", "forked", 4, 3)]


def test_moved_runs_find_their_parent_and_a_spoiled_one_hides_no_other(tmp_path):
    toy(tmp_path / "old/a").run(8)
    ft.fork(tmp_path / "old/a", tmp_path / "old/b"), ft.fork(tmp_path / "old/a", tmp_path / "old/c")
    (tmp_path / "old/c/parent.json").write_text("{")
    (tmp_path / "old/a/.outline.json").write_text("[")
    with pytest.warns(match="leaving out .*parent.json"):
        found = history.compare((tmp_path / "old").rename(tmp_path / "new")).runs
    assert [(run.name, run.parent, run.settings) for run in found] == [
        ("a", None, {}),
        ("b", "a", {}),
    ]
    with pytest.raises(RunFolderError, match="not a run's folder"):
        history.compare(tmp_path / "nothing")


def test_names_stay_text_in_the_table_and_the_picture(runs, capsys):
    toy(runs / "_$x^$\x1b[2J", note="\n$\\bad$").run(8)
    lines = output(capsys, "compare", runs, "--plot", runs / "all.png")
    assert len(lines) == 5 and "\x1b" not in "".join(lines)
    figure = history.compare(runs).plot()
    assert len(figure.legends[0].texts) == 3
    assert figure.axes[0].lines[-1].get_xdata().tolist() == [4, 6, 8]


def test_a_recording_has_its_config_its_training_curves_and_a_frame(tmp_path):
    policy = p.follow_schedule(lambda step: step / 2), p.evaluate(every(steps=2))
    Toy(tmp_path, *policy, scores=[5, 6], metric="loss", config={"a": 1}).run(4, losses={3: nan})
    recording = history.read(tmp_path)
    assert recording.config == {"a": 1}
    assert list(map(list, recording.curve("loss"))) == [[2, 4], [5, 6]]
    assert list(map(list, recording.curve("lr"))) == [[1, 2, 3, 4], [0, 0.5, 1, 1.5]]
    assert len(recording.curve("train/loss")[0]) == 4
    frame = recording.to_frame()
    assert (frame.index.name, list(frame.columns)) == ("step", ["lr", "train/loss", "loss"])
    assert frame["loss"].dropna().to_dict() == {2: 5, 4: 6}
    with pytest.raises(HistoryError, match="no evaluation of this run has 'lr'"):
        history.compare_patience(tmp_path, ft.Monitor("lr", mode="min"), [1])


def test_another_tools_log_has_a_frame_too(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,loss,val_loss\n0.5,1,\n1,2,3\n")
    frame = history.read(tmp_path).to_frame()
    assert (frame.index.name, frame["loss"].to_dict()) == ("epoch", {0.5: 1, 1: 2})


def test_the_fork_and_tell_commands_say_what_happened(runs, capsys):
    assert "at step 4" in output(capsys, "fork", runs / "a", runs / "c", "--at", 4)[0]
    assert (
        "when it is resumed" in output(capsys, "tell", runs / "c", "save", "--wait", 0, status=1)[0]
    )
    assert not (ft.fork(runs / "c", runs / "d") / "commands").exists()
    assert output(capsys, "tell", runs / "a", "save", status=2) == []


def test_long_policies_are_cut_down_to_where_they_differ(tmp_path, capsys):
    for name, steps in (("a", 7), ("b", 8)):
        long = ft.chain(p.evaluate(every(steps=2)), p.keep_top_k(SCORE), p.stop_after(steps=2))
        parts = {"first": long, "second": p.stop_after(steps=steps), "third": long}
        Toy(tmp_path / name, p.stages(parts), scores=[1]).run(2)
    lines = output(capsys, "compare", tmp_path)
    rows = lines[lines.index("Policies that differ:") + 1 :][:2]
    assert "second=[StopAfter(steps=7" in rows[0] and "second=[StopAfter(steps=8" in rows[1]
    assert all(len(row) < 140 and row.count("...") == 2 for row in rows)
