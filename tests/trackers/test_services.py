"""The real W&B, offline, and the real MLflow, on SQLite."""

import json
import math
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import PIL.Image
import pytest
import torch
import wandb
import xxhash
from accelerate import Accelerator
from mlflow import MlflowClient
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.validation import _validate_metric_name

import functrain as ft
from functrain import errors, policies
from functrain.integrations.accelerate import as_tracker
from functrain.trackers import MLflow, WandB
from functrain.trackers.connection import POSITION
from functrain.trackers.mlflow import allowed
from functrain.trackers.wandb_private import records, rows_in, uploaded_bytes
from tests.integrations.conftest import separate_hosts  # noqa: F401 (it applies to each test)
from tests.ranks import Processes
from tests.toy import Toy
from tests.trackers.services import WandBFiles, items, line, mlflow_curve, mlflow_runs

SCORE = ft.Monitor("acc@1", mode="max")
CONFIG = {"depth": 2, "optimizer": {"name": "sgd"}}


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making MLflow's tables takes seconds, so it is done once."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    yield path
    wandb.teardown()


@pytest.fixture
def uri(empty_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where MLflow puts a local store's files
    return f"sqlite:///{shutil.copy(empty_store, tmp_path)}"


def train(folder, uri, until, *, shift=0, config=CONFIG, then=None, quick=False):
    """The loss is the step plus `shift`. It saves every 15 steps, and is best at step 20."""

    def after_step(state):
        toy.runner.log({"memory": 100 + state.step})
        if then and state.step == until:
            then()

    settings = wandb.Settings(x_transaction_log_flush_interval=0.01 if quick else 15)
    toy = Toy(
        folder,
        policies.log_metrics(ft.every(steps=1)),
        policies.keep_latest(ft.every(steps=15), n=9),
        policies.evaluate(ft.every(steps=20)),
        policies.keep_top_k(SCORE, k=1),
        policies.stop_after(steps=until + bool(then)),
        accept=["config.depth"],
        evaluate=lambda: {"acc@1": 0.75 if toy.weight == 20 else 0.5},
        trackers=[WandB("tests", settings=settings), MLflow("tests", tracking_uri=uri)],
        config=config,
        sync_every=10,
        on_signal="continue",
    )
    return toy.run(99, losses={n: n + shift for n in range(99)}, after_step=after_step)


def train_until_killed(folder, uri, until, has_sent):
    def curves():
        yield WandBFiles(folder).curves["train/loss"]
        yield mlflow_curve(uri, mlflow_runs(uri)[0], "train/loss")

    def kill():
        if has_sent:
            while not all((40, 40) in each for each in curves()):
                time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ.pop("WANDB_SERVICE", None)  # or W&B's process would be the test's, and live on
    if has_sent:
        MLflow._seconds = WandB._seconds = 0.05
    train(folder, uri, until, then=kill, quick=has_sent)


def test_a_run_that_is_killed_and_resumed_is_one_run_with_each_point_once(tmp_path, uri):
    # First W&B has written nothing, not even up to the checkpoint. Then both have gone beyond it.
    for until, has_sent in [(33, False), (43, True)]:
        (process,) = Processes(train_until_killed, 1, tmp_path, uri, until, has_sent).members
        process.join(120)
        process.kill()
        assert process.exitcode == -signal.SIGKILL
    assert mlflow_curve(uri, mlflow_runs(uri)[0], "train/loss") == line(1, 40)
    train(tmp_path, uri, 50)

    files = WandBFiles(tmp_path)
    assert (len(files.ids), files.exits, files.axes["*"]) == (1, [0], "trainer/global_step")
    assert files.curves["train/loss"] == line(1, 50)
    assert sorted(files.curves["memory"]) == line(1, 50, shift=100)
    assert files.config.items() >= CONFIG.items()
    assert (files.summary["best/acc@1"], files.summary["best_step/acc@1"]) == (0.75, 20)
    assert files.summary["stop/reason"] == "finished"

    (run,) = mlflow_runs(uri)
    assert mlflow_curve(uri, run, "train/loss") == line(1, 50)
    assert mlflow_curve(uri, run, "acc_at_1") == [(20, 0.75), (40, 0.5), (50, 0.5)]
    assert run.data.params == {"depth": "2", "optimizer/name": "sgd"}
    assert (run.data.metrics["best/acc_at_1"], run.data.metrics["best_step/acc_at_1"]) == (0.75, 20)
    assert (run.info.status, run.info.run_name) == ("FINISHED", tmp_path.name)


def train_with_mlflow(folder, uri, steps, *, shift=0, wide=False, then=None):
    """It saves every 4 steps, and crashes after `steps` more. Step 7's loss moves by `shift`."""

    def after_step(state):
        odd = {"nan": math.nan, "inf": -math.inf, "throughput/rows": time.time(), "text": "words"}
        many = {f"n{each}": each for each in range(1000 * wide * (state.step == 7))}
        toy.runner.log(odd | many)
        if then and state.step == 7:
            then()

    chain = policies.log_metrics(ft.every(steps=1)), policies.keep_latest(ft.every(steps=4))
    toy = Toy(folder, *chain, trackers=[MLflow("tests", tracking_uri=uri)])
    losses = {n: n for n in range(9)} | {7: 7 + shift}
    toy.run(steps, losses=losses, after_step=after_step, finish=False)


def killed_with_points_past_the_position(folder, uri, gap):
    def die_once_step_7_is_there():
        if len(mlflow_curve(uri, *mlflow_runs(uri), "nan")) == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    def call(store, run_id, *parts, **named):
        if any(tag.key == POSITION for tag in named.get("tags") or (parts[-1] if parts else ())):
            die_once_step_7_is_there()
        return original(store, run_id, *parts, **named)

    def wait():
        while True:
            if gap == "files":
                die_once_step_7_is_there()
            time.sleep(0.01)

    if gap == "files":
        MlflowClient.log_text = lambda *_: fail()
    else:
        method = {"transactions": "_set_tags", "requests": "log_batch"}[gap]
        original = getattr(SqlAlchemyStore, method)
        setattr(SqlAlchemyStore, method, call)
    MLflow._seconds = 0.05
    warnings.simplefilter("ignore")
    train_with_mlflow(folder, uri, 7, wide=gap == "requests", then=wait)


@pytest.mark.parametrize("gap", ["transactions", "requests", "files"])
def test_points_that_reached_mlflow_without_their_position_are_not_repeated(tmp_path, uri, gap):
    (process,) = Processes(killed_with_points_past_the_position, 1, tmp_path, uri, gap).members
    process.join(120)
    process.kill()
    assert process.exitcode == -signal.SIGKILL
    train_with_mlflow(tmp_path, uri, 1)  # which ends before it has repeated them all
    train_with_mlflow(tmp_path, uri, 4, shift=0.5, wide=gap == "requests")

    (run,) = mlflow_runs(uri)
    assert mlflow_curve(uri, run, "train/loss") == [*line(1, 7), (7, 7.5), (8, 8)]
    for name in ("nan", "inf", "throughput/rows"):
        assert [step for step, _ in mlflow_curve(uri, run, name)] == [*range(1, 9)]
    if gap == "requests":
        assert [mlflow_curve(uri, run, f"n{n}") for n in (0, 999)] == [[(7, 0)], [(7, 999)]]


def fail():
    raise MemoryError("no room")


def test_the_status_follows_each_end_and_a_changed_resume_hides_nothing(tmp_path, uri):
    train(tmp_path, uri, 15, then=lambda: signal.raise_signal(signal.SIGTERM))
    assert mlflow_runs(uri)[0].info.status == "KILLED"
    with pytest.raises(MemoryError):
        train(tmp_path, uri, 32, then=fail)
    (run,) = mlflow_runs(uri)
    assert (run.info.status, run.data.tags["stop/message"]) == ("FAILED", "MemoryError: no room")

    shutil.rmtree(tmp_path / "checkpoints/step-00000030")
    with pytest.warns(UserWarning):
        train(tmp_path, uri, 25, shift=0.5, config={**CONFIG, "depth": 3})
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    both = line(1, 30) + line(21, 25, shift=0.5)
    assert (files.curves["train/loss"], mlflow_curve(uri, run, "train/loss")) == (both, both)
    assert (files.exits, files.config["depth"]) == ([255, 1, 0], 3)
    assert (run.data.params["depth"], run.data.tags["changed/depth"]) == ("2", "3")


def test_a_fork_is_a_new_run_that_names_its_parent_and_resumes_as_itself(tmp_path, uri):
    trunk, branch, twig = (tmp_path / name for name in ("trunk", "branch", "twig"))
    train(trunk, uri, 30)
    # The first start ends before it has a checkpoint of its own.
    with pytest.raises(MemoryError):
        train(ft.fork(trunk, branch, at=15), uri, 18, shift=0.5, then=fail)
    for until in (20, 25):
        train(ft.fork(trunk, branch, at=15), uri, until, shift=0.5)
    train(ft.fork(branch, twig), uri, 27)

    runs, files = mlflow_runs(uri), [WandBFiles(each) for each in (trunk, branch, twig)]
    curves = [line(1, 30), line(16, 25, shift=0.5), line(26, 27)]
    assert [mlflow_curve(uri, run, "train/loss") for run in runs] == curves
    assert [each.curves["train/loss"] for each in files] == curves
    assert [len(each.ids) for each in files] == [1, 1, 1]
    assert len(set.union(*(each.ids for each in files))) == 3
    for child, parent, step in [(1, trunk, 15), (2, branch, 25)]:
        (run_id,), tags = files[child - 1].ids, runs[child].data.tags
        named = {"folder": str(parent), "step": step, "run_id": run_id}
        assert files[child].config["forked_from"] == named
        assert (tags["forked_from/folder"], tags["forked_from/step"]) == (str(parent), str(step))
        assert tags["mlflow.parentRunId"] == runs[child - 1].info.run_id


@pytest.mark.parametrize("host", ["lightning", "transformers", "ignite", "accelerate"])
def test_a_hosts_resume_continues_the_run(host, tmp_path, uri):
    from tests.integrations.hosts import HOSTS, Job

    for steps in (4, 7):
        policy = ft.chain(
            policies.log_metrics(ft.every(steps=1)),
            policies.keep_latest(ft.every(steps=2)),
            policies.stop_after(steps=steps),
        )
        trackers = [WandB("tests"), MLflow("tests", tracking_uri=uri)]
        HOSTS[host](policy, tmp_path, Job(options={"trackers": trackers, "sync_every": 10}))
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    assert (len(files.ids), run.info.status) == (1, "FINISHED")
    for curve in (files.curves["train/loss"], mlflow_curve(uri, run, "train/loss")):
        assert [step for step, _ in curve] == [*range(1, 8)]


def test_starting_over_makes_a_new_run_and_ends_one_that_was_left_running(tmp_path, uri):
    with pytest.raises(MemoryError):
        train(tmp_path, uri, 3, then=fail)
    MlflowClient(uri).update_run(mlflow_runs(uri)[0].info.run_id, status="RUNNING")
    with pytest.warns(UserWarning, match="starts at step 0"):
        train(tmp_path, uri, 3)
    assert [run.info.status for run in mlflow_runs(uri)] == ["KILLED", "FINISHED"]
    assert len(WandBFiles(tmp_path).ids) == 2


def test_a_deleted_run_is_followed_by_one_with_the_whole_history(tmp_path, uri, monkeypatch):
    def as_the_server_would(**options):
        if options["id"] == deleted:
            raise wandb.errors.CommError(f"run {deleted} was previously created and deleted")
        return init(**options)

    train(tmp_path, uri, 4)
    (deleted,), init = WandBFiles(tmp_path).ids, wandb.init
    shutil.rmtree(tmp_path / "wandb")
    MlflowClient(uri).delete_run(mlflow_runs(uri)[0].info.run_id)
    monkeypatch.setattr(wandb, "init", as_the_server_would)
    with pytest.warns(UserWarning, match="no longer has the run") as caught:
        train(tmp_path, uri, 6)
    train(tmp_path, uri, 8)
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    assert (len(caught), len(files.ids - {deleted})) == (2, 1)
    assert files.curves["train/loss"] == mlflow_curve(uri, run, "train/loss") == line(1, 8)


def test_a_service_that_joins_late_or_sits_out_a_start_gets_every_point(tmp_path, uri, monkeypatch):
    chain = policies.log_metrics(ft.every(steps=1)), policies.keep_latest(ft.every(steps=2))
    for mode in (None, "offline", None, "disabled", "offline"):
        monkeypatch.setenv("WANDB_MODE", mode or "offline")
        trackers = [WandB(mode=mode), MLflow("tests", tracking_uri=uri)] if mode else []
        Toy(tmp_path, *chain, trackers=trackers).run(2, losses={n: n for n in range(11)})
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    assert files.curves["train/loss"] == mlflow_curve(uri, run, "train/loss") == line(1, 10)
    assert len(files.ids) == 1


def test_a_score_after_the_end_arrives_once_however_often_the_run_is_opened(tmp_path, uri):
    for score in (0.5, None, 0.5, 0.75):
        trackers = [WandB(), MLflow("tests", tracking_uri=uri)]
        chain = policies.keep_latest(ft.every(steps=2)), policies.stop_after(steps=2)
        with ft.Runner(ft.chain(*chain), tmp_path, trackers=trackers) as runner:
            ft.fit(runner, ft.Feed([1]), lambda batch: {})
            if score:
                runner.log({"test": score})
    for curve in (
        WandBFiles(tmp_path).curves["test"],
        mlflow_curve(uri, *mlflow_runs(uri), "test"),
    ):
        assert curve == [(2, 0.5), (2, 0.75)]


def test_another_machine_goes_on_with_each_point_once(tmp_path, uri):
    chain = policies.log_metrics(ft.every(steps=1)), policies.keep_latest(ft.every(steps=2))
    for machine in "aba":
        trackers = [WandB(), MLflow("tests", tracking_uri=uri)]
        toy = Toy(tmp_path / machine, *chain, trackers=trackers, storage=tmp_path / "storage")
        toy.run(3, losses={n: n for n in range(10)})
        time.sleep(1)  # W&B names a start's file by the second, and no job moves within one
    assert mlflow_curve(uri, *mlflow_runs(uri), "train/loss") == line(1, 9)
    curves = [WandBFiles(tmp_path / machine).curves["train/loss"] for machine in "ab"]
    assert curves == [line(1, 3) + line(7, 9), line(4, 6)]


def killed_with_an_outbox(folder, uri, arrived):
    """As the release of format 2 left it: saved at step 3, and killed after step 5."""
    client = MlflowClient(uri)
    run_id = client.create_run(client.create_experiment("tests")).info.run_id
    for step in range(1, arrived + 1):
        client.log_metric(run_id, "train/loss", step, timestamp=1000 * step, step=step)
    client.set_tag(run_id, "functrain/rows", arrived)
    with wandb.init(dir=folder, reinit="create_new") as run:
        for step in range(1, arrived + 1):
            run.log({"train/loss": step, "trainer/global_step": step})
    file = os.path.relpath(run.settings.sync_file, folder)
    headers = {"MLflow": {"id": run_id}, "WandB": {"id": run.id, "offline": True, "file": file}}
    trackers = [
        type(
            name, (ft.trackers.Tracker,), {"flush": lambda _, h=h: h | {"number": 3, "index": 3}}
        )()
        for name, h in headers.items()
    ]
    Toy(folder, policies.keep_latest(ft.every(steps=3)), trackers=trackers).run(5, finish=False)
    rows = [[n - 1, n - 1, n, float(n), {"train/loss": float(n)}] for n in range(1, 6)]
    (folder / "trackers").mkdir()
    places = {"MLflow": (uri, "tests"), "WandB": (None, None)}
    for name, header in headers.items():
        digest = xxhash.xxh32_hexdigest(repr(places[name]).encode())
        lines = (json.dumps(each) + "\n" for each in (header, *rows))
        (folder / f"trackers/{name.lower()}-{digest}.jsonl").write_text("".join(lines))


@pytest.mark.parametrize("arrived", [1, 4])
def test_a_run_that_has_an_outbox_goes_on_with_each_point_once(tmp_path, uri, arrived):
    killed_with_an_outbox(tmp_path, uri, arrived)
    chain = policies.log_metrics(ft.every(steps=1)), policies.keep_latest(ft.every(steps=3))
    for steps in (0, 3, 2):
        trackers = [WandB(), MLflow("tests", tracking_uri=uri)]
        toy = Toy(tmp_path, *chain, trackers=trackers, accept="inexact")
        toy.run(steps, losses={n: n for n in range(9)})
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    assert files.curves["train/loss"] == mlflow_curve(uri, run, "train/loss") == line(1, 8)


def test_text_that_is_not_utf_8_or_a_name_too_long_for_a_file_stops_no_tracker(tmp_path, uri):
    odd, trackers = os.fsdecode(b"caf\xe9"), [WandB(), MLflow("tests", tracking_uri=uri)]
    with (
        pytest.raises(OSError),
        ft.Runner(
            ft.chain(), tmp_path, trackers=trackers, config={odd: [odd], "file": odd}
        ) as runner,
    ):
        runner.step(runner.start())
        runner.log({odd: 1.0, "text": odd})
        runner.log({"x" * 300: "text", "beside": 2.0})
        raise OSError(odd)
    files, (run,) = WandBFiles(tmp_path), mlflow_runs(uri)
    assert (files.curves["caf\\udce9"], files.curves["beside"]) == ([(1, 1)], [(1, 2)])
    assert files.config["file"] == run.data.params["file"] == "caf\\udce9"
    assert (files.exits, run.info.status) == ([1], "FAILED")


def test_a_user_has_each_services_own_object_from_the_start_of_a_resume(tmp_path, uri):
    for number in (1, 2):
        trackers = ours, theirs = WandB(), MLflow("tests", tracking_uri=uri)
        assert (ours.run, theirs.client, theirs.run_id) == (None, None, None)
        with Toy(tmp_path, policies.keep_latest(ft.every(steps=1)), trackers=trackers).runner as r:
            state = r.start()
            ours.run.summary["mine"] = number
            theirs.client.set_tag(theirs.run_id, "mine", number)
            assert uploaded_bytes(ours.run, 30) == 0
            r.finish(r.step(state))
    assert (WandBFiles(tmp_path).summary["mine"], mlflow_runs(uri)[0].data.tags["mine"]) == (2, "2")


def test_images_text_histograms_and_odd_numbers_reach_both(tmp_path, uri):
    trackers = [WandB("tests"), MLflow("tests", tracking_uri=uri, tags={"owner": "us"})]
    with ft.Runner(ft.chain(), tmp_path, trackers=trackers) as runner:
        runner.step(runner.start())
        runner.log({"samples/é": ft.Image(torch.ones(3, 2, 5)), "../note": "<b>bold</b>"})
        runner.log({"weights": torch.tensor([1.0, 3.0]), "nan": math.nan})

    curves, media = WandBFiles(tmp_path).curves, tmp_path / "wandb/latest-run/files"
    ((step, path),) = curves["samples/é.path"]
    assert (step, PIL.Image.open(media / path).size) == (1, (5, 2))
    assert "&lt;b&gt;bold" in (media / curves["../note.path"][0][1]).read_text()
    assert sum(curves["weights.values"][0][1]) == 2

    (run,) = mlflow_runs(uri)
    files = Path(run.info.artifact_uri.removeprefix("file://"))
    assert PIL.Image.open(next(files.glob("images/samples*+step+1+*.png"))).size == (5, 2)
    assert next(files.glob("text/*")).read_text() == "<b>bold</b>"
    assert (run.data.metrics["weights/max"], run.data.tags["owner"]) == (3, "us")
    assert math.isnan(run.data.metrics["nan"])


def test_the_hosts_own_loggers_keep_every_point(tmp_path, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    accelerator = Accelerator(cpu=True, log_with=["wandb", "mlflow"])
    accelerator.init_trackers("tests", init_kwargs={"wandb": {"dir": tmp_path}})
    trackers = [as_tracker(accelerator)]
    toy = Toy(tmp_path, policies.log_metrics(ft.every(steps=1)), trackers=trackers, sync_every=10)
    toy.run(20, after_step=lambda state: toy.runner.log({"acc@1": state.step}))
    accelerator.end_training()
    (file,) = tmp_path.glob("wandb/latest-run/*.wandb")
    rows = [items(each.history.item) for each in records(file) if each.HasField("history")]
    assert [row["acc@1"] for row in rows if "train/loss" in row] == [*range(1, 21)]
    assert mlflow_curve(uri, *mlflow_runs(uri), "acc_at_1") == line(1, 20)


def test_a_sweeps_trial_keeps_its_own_run_open_and_its_own_parameters(tmp_path, uri):
    settings = wandb.Settings(sweep_id="sweep")
    with wandb.init(dir=tmp_path, settings=settings, config={"depth": 9}) as trial:
        log = policies.log_metrics(ft.every(steps=1))
        Toy(tmp_path, log, trackers=[WandB()], config=CONFIG).run(2, losses={1: 1, 2: 2})
        trial.summary["afterwards"] = 1
        assert dict(trial.config) == CONFIG | {"depth": 9}
    files = WandBFiles(tmp_path)
    assert (files.ids, files.curves["train/loss"]) == ({trial.id}, line(1, 2))


def test_the_rows_in_a_long_file_of_wandb_are_counted_up_to_where_it_is_torn(tmp_path, uri):
    with wandb.init(dir=tmp_path, reinit="create_new") as run:
        for text in ("x", "y" * 50_000, "z" * 100_000):
            run.log({"text": text})
    file = Path(run.settings.sync_file)
    assert rows_in(file) == 3
    os.truncate(file, file.read_bytes().index(b"z" * 100) + 50_000)
    assert rows_in(file) == 2


def test_mlflow_takes_every_name_and_keeps_them_apart():
    names = ["a@1", "a#1", "a_1", "../a", "..a", "/a", "a//b", "a/./b", "a/b", "a/", ".", "é (%)"]
    names += ["a" * 300, "a" * 301]
    for name in names:
        _validate_metric_name(allowed(name))
    assert len(set(map(allowed, names))) == len(names)
    assert allowed("train/loss v1.2-é") == "train/loss v1.2-é"


def test_options_that_would_break_the_one_run_are_refused():
    with pytest.raises(errors.ConfigError, match="takes no id="):
        WandB(id="mine")
    with pytest.raises(errors.ConfigError, match="pass config= to the runner"):
        WandB(config={})


def test_neither_service_is_given_a_secret(tmp_path, uri):
    def fail(state):
        raise OSError("cannot reach https://me:hunter2@host")

    trackers = [WandB(), MLflow(tracking_uri=uri, tags={"token": "hunter2"})]
    with pytest.raises(OSError):
        Toy(tmp_path, trackers=trackers, config={"hf_token": "hunter2"}).run(1, after_step=fail)
    assert trackers[1].client.get_run(trackers[1].run_id).data.params == {"hf_token": "***"}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
