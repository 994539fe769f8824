import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import history, policies, schedules
from functrain.errors import FormatVersionError, HistoryError
from tests.history import runs
from tests.history.runs import LOSS, full_policy, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_disk(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def assert_replays_exactly(policy, folder, final):
    result = history.replay(policy, folder)
    assert result.state == final == history.read(folder).final_state
    assert result.changes == ()
    return result


def at(step, action):
    return lambda runner, state: action(runner, state) if state.step == step else None


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def fail(*_):
    raise RuntimeError("out of luck")


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, train(full_policy(), folder)


def test_a_runs_own_policy_gives_its_final_state_and_its_checkpoints(plain_run):
    folder, final = plain_run
    result = assert_replays_exactly(full_policy(), folder, final)
    assert (result.stopped_step, result.steps_saved, result.notes) == (45, 0, ())
    assert sorted(result.checkpoints) == on_disk(folder)


def test_the_final_state_is_exact_after_kills_resumes_and_rollbacks(tmp_path):
    for last in (11, 35):
        killed = subprocess.run([sys.executable, runs.__file__, tmp_path, str(last)], check=False)
        assert killed.returncode == -signal.SIGKILL
        assert history.read(tmp_path).final_state is None
    final = train(full_policy(), tmp_path, spikes={14, 33})
    assert final.slot("recover")["undone_until"] == 33
    assert (tmp_path / "journal.jsonl").read_text().count('"record":"start"') == 3
    result = assert_replays_exactly(full_policy(), tmp_path, final)
    assert sorted(result.checkpoints) == on_disk(tmp_path)


class Cut(BaseException):
    pass


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    breaks=st.lists(
        st.tuples(st.sampled_from(["kill", "signal", "error"]), st.integers(1, 30)), max_size=3
    ),
    spikes=st.sets(st.integers(2, 30), max_size=3),
    sync_every=st.sampled_from([1, 4]),
)
def test_any_mix_of_kills_signals_errors_and_spikes_replays_exactly(breaks, spikes, sync_every):
    policy = full_policy(policies.check_monitors(), policies.save_on_error(), steps=32)
    options = {"spikes": spikes, "sync_every": sync_every}
    with tempfile.TemporaryDirectory() as temporary:
        folder, frozen = Path(temporary, "run"), Path(temporary, "frozen")

        def freeze(*_):
            """A copy taken now is what a kill would leave."""
            shutil.copytree(folder, frozen)
            raise Cut

        for kind, step in breaks:
            action = {"kill": freeze, "signal": interrupt, "error": fail}[kind]
            try:
                train(policy, folder, after_step=at(step, action), **options)
            except RuntimeError:
                pass
            except Cut:
                shutil.rmtree(folder)
                frozen.rename(folder)
                continue
            assert history.replay(policy, folder).state == history.read(folder).final_state
        assert_replays_exactly(policy, folder, train(policy, folder, **options))


def test_an_evaluation_that_raises_is_replayed_as_far_as_it_got(tmp_path):
    with pytest.raises(RuntimeError):
        train(full_policy(), tmp_path, on_evaluate=lambda step: step == 20 and fail())
    result = history.replay(full_policy(), tmp_path)
    assert result.state == history.read(tmp_path).final_state
    assert (result.state.stopped.reason, result.stopped_step) == ("failed", None)


def test_a_save_that_fails_is_replayed_as_not_made(tmp_path):
    with pytest.raises(Exception, match="out of luck"):
        train(full_policy(), tmp_path, export=lambda folder, state: state.step == 8 and fail())
    result = history.replay(full_policy(), tmp_path)
    assert result.state == history.read(tmp_path).final_state
    assert sorted(result.checkpoints) == on_disk(tmp_path)


def test_a_diverged_run_replays_exactly(tmp_path):
    policy = ft.chain(policies.stop_on_nonfinite(), policies.keep_latest(ft.every(steps=3)))
    final = train(policy, tmp_path, spikes={5}, sync_every=4)
    assert final.stopped.reason == "diverged"
    assert_replays_exactly(policy, tmp_path, final)


def test_a_finished_run_that_went_on_with_a_higher_limit_replays_exactly(tmp_path):
    train(full_policy(steps=12), tmp_path)
    final = train(full_policy(steps=23), tmp_path)
    assert_replays_exactly(full_policy(steps=23), tmp_path, final)
    assert history.replay(full_policy(steps=12), tmp_path).steps_saved == 11


def test_only_a_policy_that_removes_checkpoints_sees_them_removed(tmp_path):
    policy = full_policy(policies.remove_checkpoints())
    result = assert_replays_exactly(policy, tmp_path, train(policy, tmp_path))
    assert list(result.checkpoints) == on_disk(tmp_path) == ["step-00000030"]
    assert len(history.replay(full_policy(), tmp_path).state.top_k["val/loss"]) == 2


def test_a_checkpoint_deleted_between_two_starts_is_forgotten_in_replay_too(tmp_path):
    train(full_policy(), tmp_path, after_step=at(21, interrupt))
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000015")
    assert_replays_exactly(full_policy(), tmp_path, train(full_policy(), tmp_path))


def test_a_run_resumed_without_its_journal_is_replayed_from_its_own_state(tmp_path):
    train(full_policy(), tmp_path, after_step=at(17, interrupt))
    (tmp_path / "journal.jsonl").unlink()
    result = assert_replays_exactly(full_policy(), tmp_path, train(full_policy(), tmp_path))
    assert result.notes == ("The journal begins at step 18, from the run's own state.",)


def test_less_patience_stops_earlier_and_changes_no_training(tmp_path):
    train(full_policy(), tmp_path, spikes={14})
    result = history.replay(full_policy(patience=2), tmp_path)
    assert (result.stopped_step, result.steps_saved, result.changes) == (25, 20, ())
    assert [score.step for score in result.state.top_k["val/loss"]] == [15, 20]


def test_a_stop_between_two_syncs_still_sees_the_metrics_of_its_steps(tmp_path):
    train(policies.stop_after(steps=20), tmp_path, spikes={3}, sync_every=10)
    policy = ft.chain(policies.stop_after(steps=4), policies.stop_on_nonfinite())
    state = history.replay(policy, tmp_path).state
    assert (state.step, state.stopped.message) == (4, "loss was nan at step 3")


def test_another_rate_is_reported_from_the_first_step_that_it_differs(plain_run):
    policy = policies.follow_schedule(schedules.linear(start=0.1, end=0.01, steps=60))
    (change,) = history.replay(policy, plain_run[0]).changes  # the run halved its rate at step 25
    assert (change.step, change.kind) == (26, "rate")
    assert change.message == "the rate would have been 0.0625, and the run used 0.03125"


def test_a_rollback_that_the_run_did_not_make_is_reported(tmp_path):
    train(policies.stop_after(steps=20), tmp_path, spikes={9})
    (change,) = history.replay(policies.recover(ft.every(steps=4)), tmp_path).changes
    assert (change.step, change.kind) == (9, "rollback")


def test_the_runs_rollback_is_noted_for_another_policy_that_gets_that_far(tmp_path):
    train(full_policy(), tmp_path, spikes={14}, after_step=at(8, interrupt))
    train(full_policy(), tmp_path, spikes={14})
    noted = ("The run rolled back at step 14, and its curve keeps that.",)
    assert history.replay(policies.stop_after(steps=15), tmp_path).notes == noted
    assert history.compare_patience(tmp_path, LOSS, [1])[1].notes == noted
    assert history.replay(policies.stop_after(steps=14), tmp_path).notes == ()
    assert history.replay(full_policy(), tmp_path).notes == ()


def test_a_rollback_that_a_crash_undid_is_not_noted(tmp_path):
    with pytest.raises(RuntimeError, match="out of luck"):
        train(full_policy(), tmp_path, spikes={14}, after_step=at(14, fail))
    train(full_policy(), tmp_path)
    assert '"weights_only":false' in (tmp_path / "journal.jsonl").read_text()
    assert history.replay(ft.chain(), tmp_path).notes == ()


def test_ranking_the_other_way_than_the_run_did_is_noted(plain_run):
    upside_down = ft.Monitor(LOSS.name, mode="max")
    noted = ("The run ranked val/loss with mode min, and this uses max.",)
    assert history.replay(policies.keep_top_k(upside_down), plain_run[0]).notes == noted
    assert history.compare_patience(plain_run[0], upside_down, [2])[2].notes == noted
    assert history.compare_patience(plain_run[0], LOSS, [2])[2].notes == ()


def test_evaluations_that_differ_from_the_recorded_ones_are_counted(plain_run):
    assert history.replay(policies.evaluate(ft.every(steps=3)), plain_run[0]).notes == (
        "The policy asks for 12 evaluations that the recording does not have.",
        "The policy is shown 6 recorded evaluations that it does not ask for.",
    )


@dataclass(frozen=True)
class Tagged:
    tags: tuple


def remember_tags(state, event):
    return state.with_slot("tags", event.tags) if isinstance(event, Tagged) else state, ()


def test_a_users_event_is_rebuilt_only_from_a_class_that_is_given(tmp_path):
    policy = ft.chain(remember_tags, policies.stop_after(steps=3))
    tag = at(2, lambda runner, state: runner.dispatch(state, Tagged(("a", float("inf")))))
    final = train(policy, tmp_path, after_step=tag)
    assert history.replay(policy, history.read(tmp_path, event_types=[Tagged])).state == final
    without = history.replay(policy, tmp_path)
    assert without.state.slot("tags") is None
    assert "Tagged events are left out" in without.notes[0]


def edited(plain_run, tmp_path, edit):
    lines = (plain_run[0] / "journal.jsonl").read_text().splitlines(keepends=True)
    path = tmp_path / "journal.jsonl"
    path.write_text("".join(edit(lines)))
    return path


def test_a_class_name_in_a_journal_imports_nothing(plain_run, tmp_path):
    line = '{"event":"this.s","fields":{}}\n'
    path = edited(plain_run, tmp_path, lambda lines: [*lines[:-1], line, lines[-1]])
    assert history.replay(full_policy(), path).state == plain_run[1]
    assert "this" not in sys.modules


def test_a_torn_last_line_is_left_out(plain_run, tmp_path):
    path = edited(plain_run, tmp_path, lambda lines: [*lines[:-1], lines[-1][:50]])
    result = history.replay(full_policy(), path)
    assert result.state == plain_run[1]
    assert "cut short" in result.notes[0]


def test_a_journal_that_was_written_out_again_reads_the_same(plain_run, tmp_path):
    def again(lines):
        return ["\ufeff", *(json.dumps(json.loads(x), sort_keys=True) + "\r\n" for x in lines)]

    path = edited(plain_run, tmp_path, again)
    assert history.replay(full_policy(), path).state == plain_run[1]
    assert list(history.read(path).curve("val/loss")[0]) == list(range(5, 50, 5))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"event":"Measured","step":"soon","metrics":{}}', "wrong type"),
        ('{"event":"Evaluated","metrics":{"val/loss":"low"}}', "must be a number"),
        ('{"event":"StepEnd', "not valid JSON"),
        ("[]", "neither an event nor a record"),
        ("[" * 100_000, "nests too deeply"),
        ("x" * (2**24 + 1), "longer than 16,777,216"),
    ],
    ids=range(6),
)
def test_a_spoiled_line_is_named(plain_run, tmp_path, line, cause):
    path = edited(plain_run, tmp_path, lambda lines: [*lines[:5], line + "\n", *lines[6:]])
    with pytest.raises(HistoryError, match=f"journal.jsonl, line 6: .*{cause}"):
        history.replay(full_policy(), path)


def test_a_journal_of_a_newer_format_is_refused(plain_run, tmp_path):
    path = edited(plain_run, tmp_path, lambda lines: [lines[0].replace(":3,", ":4,", 1)])
    with pytest.raises(FormatVersionError, match="Upgrade"):
        history.read(path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(place=st.floats(0, 1), length=st.integers(0, 40), junk=st.binary(max_size=6))
def test_a_journal_with_any_bytes_in_it_gives_a_result_or_our_error(plain_run, place, length, junk):
    data = (plain_run[0] / "journal.jsonl").read_bytes()
    start = int(place * len(data))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "journal.jsonl").write_bytes(data[:start] + junk + data[start + length :])
        try:
            result = history.replay(policies.keep_top_k(LOSS), folder)
        except ft.FunctrainError:
            return
    assert 0 <= result.state.step <= 45


@pytest.mark.parametrize("name", ["stepended", "StepEnded.", " StepEnded"])
def test_a_step_whose_name_is_damaged_is_an_error_and_shifts_nothing(tmp_path, name):
    train(policies.stop_after(steps=3), tmp_path)
    path = tmp_path / "journal.jsonl"
    path.write_text(path.read_text().replace("StepEnded", name, 1))
    with pytest.raises(HistoryError, match=r"line 3: .* neither built in"):
        history.read(tmp_path).curve("loss")


@pytest.mark.parametrize("kind", ["StepEnded", "Measured"])
def test_a_journal_that_lacks_a_line_is_not_read_with_shifted_steps(plain_run, tmp_path, kind):
    def without_one(lines):
        lines.remove(next(each for each in lines if f'"{kind}"' in each))
        return lines

    with pytest.raises(HistoryError, match=r"the run wrote 9 events .* there are 8"):
        history.read(edited(plain_run, tmp_path, without_one))


def test_what_the_loop_has_logged_is_a_curve_without_what_a_crash_has_undone(tmp_path):
    def run(last, value, crash_at=None):
        policy = ft.chain(policies.keep_latest(ft.every(steps=2)), policies.stop_after(steps=last))
        with ft.Runner(policy, tmp_path, trackers=[]) as runner:
            for state, _ in runner.batches([0]):
                if state.step == crash_at:
                    raise ZeroDivisionError
                if runner.step(state).step != 3 or crash_at:
                    runner.log({"mine": value})
            runner.log({"test": {"f1": 0.5}})

    with pytest.raises(ZeroDivisionError):
        run(9, 1.0, crash_at=3)
    run(4, 2.0)
    recording = history.read(tmp_path)
    assert [*map(list, recording.curve("mine"))] == [[1, 2, 4], [1, 1, 2]]
    assert [*map(list, recording.curve("test/f1"))] == [[4], [0.5]]
