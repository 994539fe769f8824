"""The run's folder has all that was logged, whatever the trackers do."""

import json
import math
import uuid

import fsspec
import pytest
import torch
from matplotlib.figure import Figure

import functrain as ft
from functrain import errors, history, policies
from functrain.journal import logs
from functrain.journal.reader import Backwards
from functrain.tensors import device_streams
from functrain.trackers import Tracker
from tests.toy import Toy

LATEST = policies.keep_latest(ft.every(steps=2))


def logged(folder):
    lines = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
    return [(each["step"], each["values"]) for each in lines if each.get("record") == "log"]


def media(folder):
    return {path.name: path.read_bytes() for path in (folder / "media").glob("[!.]*")}


def test_numbers_are_in_the_journal_and_text_and_pictures_are_files(tmp_path):
    image = ft.Image(torch.ones(2, 2))
    with ft.Runner(ft.chain(), tmp_path, trackers=[]) as runner:
        runner.finish(runner.step(runner.start()))
        runner.log({"test": {"f1": 0.1}, "odd": math.inf, "spread": torch.tensor([1.0, 3.0])})
        for text in ("first", "second", "first"):
            runner.log({"note": text})
        runner.log({"face": image})
        (step, numbers), *files = logged(tmp_path)  # at once, as a kill may come
    assert (step, numbers["test/f1"], numbers["spread"]["mean"]) == (1, 0.1, 2)
    names = [each["file"] for _, values in files for each in values.values()]
    assert [media(tmp_path)[name] for name in names] == [b"first", b"second", b"first", image.png]
    assert len(media(tmp_path)) == 3
    assert next(logs.entries_from(tmp_path, 0))[1].values["odd"] == math.inf
    assert history.read(tmp_path).final_state.step == 1


def test_the_journal_is_read_from_either_end_with_the_same_offsets(tmp_path):
    with ft.Runner(ft.chain(), tmp_path, trackers=[]) as runner:
        runner.start()
        for count in (1, 2500, 1):
            runner.log({f"{'x' * 100}{n}": n for n in range(count)})
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write('{"record":"log","segm')
    *entries, (_, start) = logs.newest_first(tmp_path)
    assert start.is_first and [len(e.values) for _, e in entries] == [1, 500, 1000, 1000, 1]
    for offset, entry in entries:
        assert next(logs.entries_from(tmp_path, offset))[1] == entry


def test_a_figure_that_cannot_be_drawn_is_refused_where_it_is_logged(tmp_path):
    (figure := Figure()).suptitle(r"$\nosuch$")
    with ft.Runner(ft.chain(), tmp_path) as runner:
        runner.start()
        with pytest.raises(errors.MetricError, match="cannot log 'plot'"):
            runner.log({"plot": figure})


def test_text_goes_to_another_machine_in_packs_and_to_a_fork(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    for machine in "aba":
        toy = Toy(tmp_path / machine, LATEST, storage=url)
        log = lambda s, toy=toy: toy.runner.log({f"n{n}": f"{s.step}" for n in range(5)})  # noqa: E731
        toy.run(2, after_step=log)
    texts = {f"n{n}-{step:08d}.txt": b"%d" % step for n in range(5) for step in range(1, 7)}
    assert media(tmp_path / "a") == texts
    assert len(fsspec.filesystem("memory").glob(f"{url}/run-logs/media-*")) == 6
    fork = ft.fork(url, tmp_path / "fork")
    assert (len(logged(fork)), media(fork)) == (6, texts)


class Fickle(Tracker):
    def __init__(self, is_logged_in=True):
        self.is_logged_in, self.calls = is_logged_in, []

    def start(self, run):
        if not self.is_logged_in:
            raise PermissionError("not logged in")
        self.calls.append(run.bookmark)

    def flush(self):
        return "mine"

    def close(self, state, summary):
        self.calls.append(state.stopped and state.stopped.reason)


def test_a_tracker_that_cannot_start_a_new_run_or_a_fork_is_an_error(tmp_path):
    Toy(tmp_path / "parent", LATEST).run(2)
    for folder in (tmp_path / "new", ft.fork(tmp_path / "parent", tmp_path / "fork")):
        toy = Toy(folder, LATEST, trackers=[other := Fickle(), Fickle(is_logged_in=False)])
        with pytest.raises(errors.TrackerError, match=r"Fickle\+ cannot start.*not logged in"):
            toy.run(1, after_step=lambda _: pytest.fail("it took a step"))
        assert other.calls == [None, "failed"]
        Toy(folder, LATEST).run(1)


def test_on_a_resume_it_gets_a_warning_and_keeps_its_bookmark(tmp_path):
    Toy(tmp_path, LATEST, trackers=[Fickle()]).run(2)
    with pytest.warns(UserWarning, match="failed in start"):
        assert Toy(tmp_path, LATEST, trackers=[Fickle(is_logged_in=False)]).run(2).step == 4
    Toy(tmp_path, LATEST, trackers=[tracker := Fickle()]).run(2)
    assert tracker.calls[0] == "mine"


@pytest.mark.parametrize("draws", [False, True])
def test_a_devices_stream_is_set_only_after_a_tracker_has_drawn(tmp_path, monkeypatch, draws):
    class Device(Tracker):
        state = 0

        def log(self, values, step):
            Device.state += draws

        def progress(self, state, metrics):
            pass

    def restore(streams, **_):
        if "devices" in streams:
            sets.append(Device.state)
            Device.state = streams["devices"].item()

    sets = []
    monkeypatch.setattr(device_streams, "capture", lambda: {"devices": torch.tensor(Device.state)})
    monkeypatch.setattr(device_streams, "restore", restore)
    Toy(tmp_path, policies.log_metrics(ft.every(steps=1)), trackers=[Device()]).run(3)
    assert (sets, Device.state) == ([1, 1, 1] if draws else [], 0)


@pytest.mark.parametrize("head", ['{"event":"StepEnded"', '{"record":"log"'])
def test_what_follows_a_garbled_line_is_not_taken_for_the_saved_steps_own(tmp_path, head):
    position = {"segment": "a", "events": 0}
    lines = [json.dumps({"record": "mark", "position": position}, separators=(",", ":"))]
    lines += ['{"event":"EpochEnded"}', head + "\0\0\0}", '{"event":"Evaluated","metrics":{}}']
    (tmp_path / "journal.jsonl").write_text("\n".join([*lines, ""]))
    assert list(Backwards.in_folder(tmp_path).events_after(position)) == [{"event": "EpochEnded"}]
