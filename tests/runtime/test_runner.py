import json
import re
import threading

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies, schedules
from functrain.errors import ConfigError, EffectError, MetricError, MonitorError, RunFolderError
from functrain.tensors import meter
from tests.job import kept
from tests.toy import Toy

EACH = ft.every(steps=1)


@attrs.frozen
class Notify:
    text: str


def journal(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


def test_the_first_update_uses_the_schedule_at_zero_and_the_log_says_so(tmp_path):
    toy = Toy(tmp_path, policies.follow_schedule(lambda step: step + 1), policies.log_metrics(EACH))
    toy.run(1)
    assert (toy.weight, toy.logged) == (1, [(1, "train/loss", 1), (1, "train/lr", 1)])


@pytest.mark.parametrize("sync_every", [1, 3, 100])
def test_logs_are_window_means_however_late_the_metrics_arrive(tmp_path, sync_every):
    chain = policies.follow_schedule(float), policies.log_metrics(ft.every(steps=2))
    toy = Toy(tmp_path, *chain, sync_every=sync_every)
    toy.run(5, losses={1: 1.0, 2: 3.0, 3: 10.0, 4: 20.0, 5: 7.0})
    assert toy.logged == [
        *[(2, "train/loss", 2), (2, "train/lr", 1)],
        *[(4, "train/loss", 15), (4, "train/lr", 3)],
        *[(5, "train/loss", 7), (5, "train/lr", 4)],
    ]


def test_numbers_of_any_kind_are_journaled_as_floats_at_full_precision(tmp_path):
    metrics = {"a": np.float32(0.5), "b": torch.tensor(2), "c": True, "d": {"e": 0.1 + 0.2}}
    with ft.Runner(ft.chain(), tmp_path, trackers=[], config={"depth": 3}) as runner:
        runner.finish(runner.step(runner.start(), metrics))
    start, *events, end = journal(tmp_path)
    assert (start["config"], end["state"]["step"]) == ({"depth": 3}, 1)
    assert [each["event"] for each in events] == ["RunStarted", "StepEnded", "Measured", "RunEnded"]
    assert (
        repr(events[2]["metrics"]) == "{'a': 0.5, 'b': 2.0, 'c': 1.0, 'd/e': 0.30000000000000004}"
    )


@pytest.mark.parametrize("sync_every", [1, 5])
@pytest.mark.parametrize("value", ["high", torch.ones(2), [1.0], None])
def test_a_metric_that_is_no_number_is_refused_by_name_at_once(tmp_path, value, sync_every):
    with ft.Runner(ft.chain(), tmp_path, trackers=[], sync_every=sync_every) as runner:
        state = runner.start()
        with pytest.raises(MetricError, match="'odd'"):
            runner.step(state, {"odd": value})


def test_steps_inside_a_window_make_no_transfer_and_its_end_makes_one(tmp_path, monkeypatch):
    # A meta tensor has no values, so any attempt to read one raises.
    transfers = []

    def to_host(tensors):
        transfers.append(len(tensors))
        return [0.0] * len(tensors)

    monkeypatch.setattr(meter, "to_host", to_host)
    chain = ft.chain(policies.stop_on_nonfinite(), policies.log_metrics(EACH))
    with ft.Runner(chain, tmp_path) as runner:
        state, seen = runner.start(), []
        for _ in range(20):
            loss = torch.ones((), device="meta")
            state = runner.step(state, {"loss": loss, "norm": loss.half()})
            seen.append(len(transfers))
    assert (seen, transfers) == ([0] * 9 + [1] * 10 + [2], [20, 20])


def test_mixed_dtypes_reach_the_host_in_one_transfer_and_in_order(monkeypatch):
    calls, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: calls.append(1) or tolist(self))
    tensors = [torch.tensor(0.5).half(), torch.tensor(2**40 + 1), torch.tensor(True)] * 2
    assert (meter.to_host(tensors), calls) == ([0.5, 2**40 + 1, 1.0] * 2, [1])


@pytest.mark.cuda
def test_a_gpu_is_not_waited_for_inside_a_window(tmp_path):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    step = ft.train_step(model, lambda m, x: m(x).mean(), optimizer, clip_norm=1.0)
    batch = torch.ones(2, 4, device="cuda")
    with ft.Runner(policies.stop_on_nonfinite(), tmp_path, sync_every=10) as runner:
        state = runner.start()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(9):
                state = runner.step(state, step(batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert runner.finish(state).step == 9


def test_users_events_and_effects_pass_through(tmp_path):
    def echo(state, event):
        return state, [Notify(event.text.upper())] if isinstance(event, Notify) else []

    seen = []
    handlers = {Notify: lambda effect, state: seen.append((effect.text, state.step))}
    with ft.Runner(echo, tmp_path, handlers=handlers, trackers=[]) as runner:
        runner.dispatch(runner.step(runner.start()), Notify("hello"))
    assert seen == [("HELLO", 1)]
    assert journal(tmp_path)[-2] == {"event": f"{__name__}.Notify", "fields": {"text": "hello"}}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (policies.request(EACH, Notify("x")), "handlers={Notify: "),
        (policies.evaluate(EACH), "has no evaluator"),
        (policies.follow_schedule(schedules.constant(value=1), group=0), "no optimizer"),
        (policies.average_weights(EACH), "objects has no 'average'"),
    ],
)
def test_an_effect_that_cannot_be_done_says_what_is_missing(tmp_path, policy, message):
    with pytest.raises(EffectError, match=message), ft.Runner(policy, tmp_path) as runner:
        runner.step(runner.start())


def test_a_wrong_monitor_fails_before_training_when_checked(tmp_path):
    keep = policies.keep_top_k(ft.Monitor("scor", mode="max"))
    toy = Toy(
        tmp_path, policies.check_monitors(), policies.evaluate(ft.every(steps=9)), keep, scores=[1]
    )
    with pytest.raises(MonitorError, match="Did you mean 'score'"):
        toy.run(5)
    assert (toy.weight, kept(tmp_path)) == (0, [])


def test_flipping_a_monitors_mode_on_resume_is_an_error(tmp_path):
    def chain(mode):
        return policies.evaluate(EACH), policies.keep_top_k(ft.Monitor("score", mode=mode))

    Toy(tmp_path, *chain("max"), scores=[1]).run(1)
    with pytest.raises(MonitorError, match="mode='max'"):
        Toy(tmp_path, *chain("min")).run(1)
    assert Toy(tmp_path, *chain("max")).run(0).step == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objects": {"../x": nn.Identity()}}, "'../x'"),
        ({"objects": {"Net": nn.Identity(), "net": nn.Identity()}}, "apart from case"),
        ({"objects": {"data": [1]}}, "into a functrain.Box"),
        ({"objects": nn.Identity()}, "must be a dict"),
        ({"evaluate": {"loss": 1}}, r"evaluate\[.loss.\] must be"),
        ({"sync_every": 0}, "got 0"),
        ({"trackers": [print]}, "log\\(values, step\\)"),
        ({"handlers": {ft.Save: print}}, "of your own"),
        ({"on_signal": "ignore"}, "'ignore'"),
        ({"signals": [9]}, "SIGKILL cannot be caught"),
        ({"config": 3}, "got 3"),
        ({"folder": "s3://bucket/run"}, "storage="),
    ],
)
def test_wrong_arguments_fail_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        ft.Runner(**{"policy": ft.chain(), "folder": tmp_path / "run"} | options)
    assert list(tmp_path.iterdir()) == []


def test_calls_out_of_order_are_explained(tmp_path):
    runner = ft.Runner(ft.chain(), tmp_path, trackers=[])
    with pytest.raises(ConfigError, match="inside `with"):
        runner.start()
    with runner:
        with pytest.raises(ConfigError, match="between start"):
            runner.step(ft.TrainState())
        stale = runner.start()
        runner.step(stale)
        with pytest.raises(ConfigError, match=r"state = runner.step"):
            runner.step(stale)


def test_a_fresh_run_gets_a_timestamped_folder_and_leaves_the_old_one(tmp_path):
    old = tmp_path / "run"
    Toy(old, policies.keep_latest(EACH)).run(3)
    before = {path: path.stat().st_mtime_ns for path in old.rglob("*")}
    toys = [Toy(old, policies.keep_latest(EACH), fresh=True) for _ in range(2)]
    assert [toy.run(1).step for toy in toys] == [1, 1]
    assert re.fullmatch(r"run-\d{8}-\d{6}", toys[0].runner.folder.name)
    assert toys[0].runner.folder != toys[1].runner.folder
    assert {path: path.stat().st_mtime_ns for path in old.rglob("*")} == before


def test_a_live_folder_is_locked(tmp_path):
    with Toy(tmp_path).runner, pytest.raises(RunFolderError, match="in use"):
        Toy(tmp_path).run(1)
    assert Toy(tmp_path).run(1).step == 1


def test_changing_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    toy = Toy("run", policies.keep_latest(EACH))
    toy.run(2, finish=False, after_step=lambda state: monkeypatch.chdir(tmp_path / "elsewhere"))
    assert kept(tmp_path / "run") == ["step-00000002"]


def test_the_runner_works_off_the_main_thread(tmp_path):
    toy = Toy(tmp_path, policies.keep_latest(EACH))
    thread = threading.Thread(target=toy.run, args=(2,))
    thread.start()
    thread.join()
    assert ft.read_state(tmp_path).step == 2


def test_a_failing_tracker_warns_once_and_hides_nothing_from_the_others(tmp_path):
    class Broken:
        def log(self, values, step):
            raise OSError("disk full")

    witness = Toy(tmp_path / "unused")
    with pytest.warns(UserWarning, match=r"Broken failed in log.*disk full") as warned:
        Toy(tmp_path, policies.log_metrics(EACH), trackers=[Broken(), witness]).run(3)
    assert (len(warned), {step for step, *_ in witness.logged}) == (1, {1, 2, 3})


def test_a_time_limit_counts_across_resumes(tmp_path):
    first = Toy(tmp_path, policies.keep_latest(EACH)).run(3)
    limit = policies.stop_after(seconds=first.elapsed)
    assert first.elapsed > 0
    assert Toy(tmp_path, policies.keep_latest(EACH), limit).run(5).step == 3


def test_statistics_are_of_this_steps_parameters_and_gradients(tmp_path):
    toy = Toy(tmp_path)
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, -4.0]])
    step = ft.train_step(model, lambda m, x: m(x).mean(), torch.optim.SGD(model.parameters(), 0))
    policy = policies.log_statistics(EACH, histograms=True)
    with ft.Runner(policy, tmp_path, objects={"model": model}, trackers=[toy]) as runner:
        runner.step(runner.start(), step(torch.tensor([[1.0, 2.0]])))
    logged = {name: value for _, name, value in toy.logged}
    names = [f"parameters/weight/{each}" for each in ("mean", "std", "norm", "min", "max")]
    assert [logged[name] for name in names] == [-0.5, 3.5, 5, -4, 3]
    assert logged["gradients/weight/mean"] == 1.5
    assert logged["gradients/weight"].counts == (1, *[0] * 62, 1)


def test_a_trace_prints_each_event_as_text(tmp_path, capsys):
    with ft.Runner(policies.trace(), tmp_path, trackers=[]) as runner:
        runner.dispatch(runner.start(), ft.Interrupted("\x1b[2J"))
    assert capsys.readouterr().err.splitlines() == [
        "step 0 epoch 0: RunStarted()",
        "step 0 epoch 0: Interrupted(cause='\\x1b[2J')",
    ]


def test_a_plain_loop_cannot_train_on_past_a_stop(tmp_path):
    with Toy(tmp_path, policies.stop_after(steps=1)).runner as runner:
        state = runner.step(runner.start())
        with pytest.raises(ConfigError, match=r"reached 1 step.*Check state.stopped"):
            runner.step(state)


def test_breaking_out_of_a_plain_loop_on_an_interruption_does_not_complete_the_epoch(tmp_path):
    with Toy(tmp_path, policies.keep_latest(ft.every(epochs=1))).runner as runner:
        state = runner.dispatch(runner.step(runner.start()), ft.Interrupted())
        runner.finish(runner.dispatch(state, ft.EpochEnded()))
    assert (ft.read_state(tmp_path).epoch, ft.read_state(tmp_path).batch) == (0, 1)


def test_an_evaluator_that_no_policy_asks_for_is_refused_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"Add policies.evaluate"):
        Toy(tmp_path, policies.keep_top_k(ft.Monitor("score", mode="max"))).run(0)


def test_an_average_that_was_never_updated_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="nothing updates 'average'"):
        Toy(tmp_path, objects={"average": ft.WeightAverage(nn.Linear(1, 1))}).run(1)


@pytest.mark.parametrize("sync_every", [1, 2])
def test_a_metric_with_one_element_is_one_number(tmp_path, sync_every):
    toy = Toy(tmp_path, policies.log_metrics(ft.every(steps=2)), sync_every=sync_every)
    toy.run(2, losses={1: torch.full((1,), 3.0), 2: torch.ones(1, 1)})
    assert (2, "train/loss", 2.0) in toy.logged
