import json
import shutil
import subprocess
import sys
import threading
import tomllib
from importlib import import_module
from pathlib import Path

import fsspec
import pytest
from safetensors.torch import load_file

import functrain as ft
from functrain import policies
from functrain.cli import main
from tests.history.runs import full_policy, train

LOG = "step,val_loss\n10,0.9\n20,0.5\n30,0.6\n40,0.7\n50,0.4\n60,0.8\n"
MONITOR = ("--monitor", "val_loss", "--mode", "min")


@pytest.fixture
def command(capsys):
    """Run a command. Its output comes with single spaces, whatever the columns' widths."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(each) for each in arguments])
        out, err = capsys.readouterr()
        assert found == status, err
        run.errors = err
        return "\n".join(" ".join(line.split()) for line in out.splitlines())

    return run


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    return tmp_path / "log.csv"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(full_policy(), folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "my run [1]"))


def test_replay_compares_the_stop_with_the_whole_run(command, log):
    assert command("replay", log, *MONITOR, "--patience", 2, "--top-k", 2).splitlines()[1:] == [
        "Best val_loss of the whole run (6 evaluations): 0.4 at step 50",
        "",
        "Stops at step 40: val_loss did not improve in 2 evaluations",
        "Best val_loss by then 0.5 at step 20",
        "Steps saved 20 (33%)",
        "Checkpoints kept 20, 30",
    ]


def test_several_patiences_give_a_table(command, log):
    assert command("replay", log, *MONITOR, "--patience", 3, 1, "--patience", 2).splitlines()[
        4:
    ] == [
        "1 30 0.5 at step 20 30 (50%) 20",
        "2 40 0.5 at step 20 20 (33%) 20",
        "3 never 0.4 at step 50 0 (0%) 50",
    ]


def test_json_is_one_object_for_one_patience_and_a_list_for_several(command, log):
    one = json.loads(command("replay", log, *MONITOR, "--patience", 3, "--top-k", 2, "--json"))
    assert one == {
        "best_step": 50,
        "best_value": 0.4,
        "stopped_step": None,
        "top_k_steps": [50, 20],
    }
    several = json.loads(command("replay", log, *MONITOR, "--patience", 1, 2, "--json"))
    assert [(row["patience"], row["stopped_step"]) for row in several] == [(1, 30), (2, 40)]


def test_json_has_nulls_when_no_score_is_finite_and_keeps_notes_apart(command, log):
    log.write_text("epoch,val_loss\n0,nan\n0,inf\n")
    assert json.loads(command("replay", log, *MONITOR, "--patience", 1, "--json")) == {
        "best_step": None,
        "best_value": None,
        "stopped_step": 0,
        "top_k_steps": [],
    }
    assert "note: 'val_loss' goes back to epoch 0" in command.errors


def test_the_plot_has_the_marks(command, log, tmp_path):
    pytest.importorskip("matplotlib")
    log.write_text(LOG.replace("val_loss", "$a^$"))
    arguments = ("--monitor", "$a^$", "--mode", "min", "--patience", 1, 3)
    command("replay", log, *arguments, "--plot", tmp_path / "curve.svg")
    picture = (tmp_path / "curve.svg").read_text()
    assert "patience 1 stops at 30" in picture
    assert "best 0.4 at 50 with patience 3" in picture


POLICY = """
from dataclasses import dataclass
import functrain as ft
from functrain import policies, schedules

loss = ft.Monitor("val_loss", mode="min")
plateau = ft.chain(
    policies.follow_schedule(schedules.constant(value=0.1)),
    policies.reduce_on_plateau(loss, patience=1),
    policies.early_stop(loss, patience=2),
    policies.keep_top_k(loss),
)

def broken(state, event):
    return 1 / 0

@dataclass
class Bored:
    why: str

def listen(state, event):
    return state.stop("bored", event.why) if isinstance(event, Bored) else state, ()

if __name__ == "__main__":
    with ft.Runner(listen, "run", trackers=[]) as runner:
        runner.finish(runner.dispatch(runner.step(runner.start()), Bored("nothing new")))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(POLICY)
    return tmp_path / "train.py"


def test_a_policy_from_a_file_is_replayed_and_its_change_of_rate_is_said(command, log, script):
    out = command("replay", log, "--policy", f"{script}:plateau")
    assert "Stops at step 40" in out
    assert "Checkpoints kept step-00000020" in out
    assert "at step 30: it changes the rate from 0.1 to 0.01" in out
    assert "no longer applies" in out
    found = json.loads(command("replay", log, "--policy", f"{script}:plateau", "--json"))
    assert (found["best_step"], found["changes"]) == (20, [{"step": 30, "kind": "rate"}])


def test_a_scripts_own_events_are_rebuilt_from_its_classes(command, script, tmp_path):
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    out = command("replay", tmp_path / "run", "--policy", f"{script}:listen")
    assert "Stops at step 1: nothing new" in out
    assert "This is exactly the state that the run ended in." in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--monitor val_loss", "needs --monitor NAME and --mode"),
        ("--monitor val_los --mode min", "Did you mean 'val_loss'?"),
        ("--monitor val_loss --mode min --patience 0", "--patience must be an integer"),
        ("--monitor val_loss --mode min --top-k 0", "--top-k must be an integer"),
        ("--monitor val_loss --mode min --min-delta 1", "needs --patience"),
        ("--monitor val_loss --mode min --patience 1 --min-delta nan", "--min-delta must be"),
        ("--monitor val_loss --mode min --plot curve", "must end in a format"),
        ("--policy train.py", "takes file.py:name"),
        ("--policy absent.py:x", "does not exist"),
        ("--policy train.py:plato", "Did you mean 'plateau'?"),
        ("--policy train.py:loss", "must be a policy"),
        ("--policy train.py:broken", "train.py, line 15: ZeroDivisionError"),
        ("--policy train.py:plateau --patience 2", "--patience cannot go with --policy"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(
    command, log, script, monkeypatch, arguments, message
):
    monkeypatch.chdir(script.parent)
    command("replay", log, *arguments.split(), status=2)
    assert message in command.errors
    assert command.errors.count("\n") == 1


def test_control_characters_in_files_do_not_reach_the_terminal(command, log, tmp_path):
    def stop(state, event):
        return state.stop("odd", "\x1b[2J\u202e\nStatus fine"), ()

    train(stop, tmp_path / "run")
    assert r"odd: \x1b[2J\u202e\nStatus fine" in command("show", tmp_path / "run")
    log.write_text("step,\x1b]0;title\x07\n1,1\n")
    command("replay", log, *MONITOR, status=2)
    assert command.errors.removesuffix("\n").isprintable()


def test_show_gives_progress_stop_best_and_checkpoints(command, run):
    out = command("show", run)
    assert "Status early_stop: val/loss did not improve in 3 evaluations" in out
    assert "Progress step 45, 6 epochs, 9 evaluations" in out
    assert "Best val/loss 0.4 at step 30, in step-00000030" in out
    files = (run / "checkpoints" / "step-00000035").rglob("*.safetensors")
    size = sum(file.stat().st_size for file in files)
    (row,) = (line for line in out.splitlines() if line.startswith("step-00000035"))
    assert f"resumable {size / 1000:.1f} kB" in row
    assert row.endswith("#2 val/loss (0.45)")


def test_show_and_verify_write_nothing(command, run):
    def contents():
        return {path: path.stat().st_mtime_ns for path in run.rglob("*")}

    before = contents()
    command("show", run)
    command("verify", run)
    assert contents() == before


def test_show_and_verify_keep_up_with_a_live_run_that_deletes_checkpoints(command, tmp_path):
    policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=40))
    started = threading.Event()
    options = {"signals": (), "after_step": lambda runner, state: started.set()}
    thread = threading.Thread(target=train, args=(policy, tmp_path), kwargs=options)
    thread.start()
    try:
        assert started.wait(60)
        outputs = []
        while thread.is_alive():
            outputs.append(command("show", tmp_path) + command("verify", tmp_path))
    finally:
        thread.join()
    assert any("Status running" in out for out in outputs)
    assert not any("is damaged" in out for out in outputs)
    assert ft.read_state(tmp_path).step == 40


@pytest.mark.parametrize("file", ["model.safetensors", "manifest.json"])
def test_verify_names_a_changed_file_and_exits_with_1(command, run, file):
    assert "0 damaged, 0 missing" in command("verify", run)
    path = run / "checkpoints" / "step-00000030" / file
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    out = command("verify", run, status=1)
    assert f"DAMAGED step-00000030: {path}" in out
    assert "1 damaged, 0 missing" in out


def test_verify_notices_a_checkpoint_that_is_gone(command, run):
    shutil.rmtree(run / "checkpoints" / "step-00000030")
    assert "MISSING step-00000030" in command("verify", run, status=1)


def test_verify_does_not_miss_checkpoints_that_the_run_removed(command, tmp_path):
    train(full_policy(policies.remove_checkpoints()), tmp_path)
    assert "1 sound" in command("verify", tmp_path)


def test_verify_does_not_miss_a_checkpoint_whose_save_failed(command, tmp_path):
    with pytest.raises(Exception, match="division by zero"):
        train(full_policy(), tmp_path, export=lambda folder, state: 1 / (state.step - 8))
    assert "0 missing" in command("verify", tmp_path)
    assert "Status failed:" in command("show", tmp_path)


def test_a_spoiled_journal_does_not_hide_the_checkpoints(command, run):
    (run / "journal.jsonl").write_text("rubbish\n")
    assert "Best val/loss 0.4 at step 30" in command("show", run)


def test_checkpoints_at_a_url_are_shown_and_verified(command, tmp_path):
    url = f"memory://{tmp_path.name}"
    try:
        train(full_policy(), tmp_path, storage=url)
        assert "Best val/loss 0.4 at step 30" in command("show", url)
        assert "0 damaged" in command("verify", url)
        assert f"storage='{url}/'" in command("show", tmp_path)
        assert f"storage='{url}/'" in command("verify", tmp_path, status=1)
    finally:
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("name", ["show", "verify"])
def test_a_folder_that_is_no_run_is_an_error(command, tmp_path, name):
    command(name, tmp_path / "absent", status=2)
    assert "not a functrain run" in command.errors
    assert "use `functrain replay`" in command.errors
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize(("which", "step"), [("best", 30), ("latest", 45), ("step-00000035", 35)])
def test_export_writes_weights_that_stock_safetensors_opens(command, run, tmp_path, which, step):
    out = tmp_path / "model.safetensors"
    assert f"weights of step {step}" in command("export", run, "--which", which, out)
    assert load_file(out)["weight"].item() == step


def test_export_overwrites_no_file_of_another_kind(command, run):
    command("export", run, run / "journal.jsonl", status=2)
    assert "must end in .safetensors" in command.errors


def test_only_export_imports_torch(run, log, script, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "events") as writer:
        writer.add_scalar("val_loss", 1.0, 1)
    commands = [
        ["show", str(run)],
        ["verify", str(run)],
        ["replay", str(run), "--monitor", "val/loss", "--mode", "min"],
        ["replay", str(tmp_path / "events"), *MONITOR],
        ["replay", str(log), "--policy", f"{script}:plateau"],
    ]
    code = f"""
import sys
from functrain.cli import main
assert [main(each) for each in {commands!r}] == [0] * 5
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_module_and_the_script_are_the_same_command(log):
    arguments = [
        sys.executable,
        "-m",
        "functrain",
        "replay",
        log,
        "--monitor",
        "x",
        "--mode",
        "min",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr[:17]) == (2, "functrain: error:")
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    module, name = project["scripts"]["functrain"].split(":")
    assert getattr(import_module(module), name) is main


def test_show_has_the_counts(command, tmp_path):
    with ft.Runner(ft.chain(), tmp_path, trackers=[]) as runner:
        runner.finish(runner.step(runner.start(), {"tokens": ft.Count(12345)}))
    assert "step 1, 0 epochs, 0 evaluations, 12,345 tokens, " in command("show", tmp_path)
