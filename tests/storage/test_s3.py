"""The real s3fs, against moto's server."""

import itertools
import os
import random
import signal
import time
import uuid

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.checkpoint.catalog import open_storage
from functrain.runtime.watchdog import STALLED
from tests import servers
from tests.ranks import Processes, in_process

STALL = 4


@pytest.fixture(scope="module")
def server():
    with servers.s3() as valve:
        yield valve


@pytest.fixture
def remote(server):
    yield {"storage": f"s3://functrain-test/{uuid.uuid4().hex}", "storage_options": server.options}
    server.bytes_per_second, server.refuses = None, lambda *_: False
    server.is_open.set()


def train(folder, steps, megabytes, options, step=lambda: None):
    """Returns the seconds that the start took, and the first weight."""
    servers.stay_on_this_machine()
    model = nn.Embedding(megabytes << 8, 1 << 10, _weight=torch.zeros(megabytes << 8, 1 << 10))
    policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=steps))
    with ft.Runner(policy, folder, objects={"model": model}, trackers=[], **options) as runner:
        began, state = time.monotonic(), runner.start()
        seconds = time.monotonic() - began
        while not state.stopped:
            model.weight.data += 1
            step()
            state = runner.step(state)
        runner.finish(state)
    return seconds, model.weight[0, 0].item()


@pytest.mark.long
@pytest.mark.parametrize("megabytes", [8, 64])  # s3fs has another way for over 50
def test_a_download_may_take_longer_than_stall_seconds(tmp_path, server, remote, megabytes):
    in_process(train, tmp_path, 2, megabytes, remote)
    server.bytes_per_second = (megabytes << 20) / (3 * STALL)
    seconds, weight = in_process(train, tmp_path, 2, megabytes, remote | {"stall_seconds": STALL})
    assert seconds > 2 * STALL and weight == 2


@pytest.mark.long
def test_a_download_that_gets_nowhere_is_a_stall(tmp_path, server, remote):
    in_process(train, tmp_path, 1, 1, remote)
    server.refuses = lambda _, path: path.endswith("model.safetensors") and time.sleep(30)
    (process,) = Processes(train, 1, tmp_path, 1, 1, remote | {"stall_seconds": STALL}).members
    process.join(60)
    process.kill()
    assert process.exitcode == STALLED


def draw_while_saving(folder, options):
    def draw():
        for _ in range(50):
            draws.append(random.random())
            time.sleep(0.002)

    draws = []
    random.seed(0)
    train(folder, 2, 1, options | {"background": True}, draw)
    return [*draws, random.random()]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_retries_leave_the_random_stream_alone(tmp_path, server, remote, mode):
    requests = itertools.count()
    server.refuses = lambda *_: next(requests) % 5 == 0
    options = remote["storage_options"] | {"config_kwargs": {"retries": {"mode": mode}}}
    draws = in_process(draw_while_saving, tmp_path, remote | {"storage_options": options})
    unmoved = random.Random(0)
    assert draws == [unmoved.random() for _ in range(101)]


def test_botocore_backs_off_with_another_generator(remote):
    from botocore.retries.standard import ExponentialBackoff, RetryContext

    from functrain import jitter

    backoff, before = ExponentialBackoff(), random.getstate()
    with jitter.apart():
        assert backoff.delay_amount(RetryContext(attempt_number=2)) > 0
    assert random.getstate() == before


@pytest.mark.parametrize("size", [0, 1, 1 << 16, (3 << 20) + 1])
def test_a_download_has_every_byte(remote, size):
    storage, content = open_storage(*remote.values()), random.Random(0).randbytes(size)
    storage.replace("a [1]*", content)
    with storage.local_copy("a [1]*") as copy:
        assert copy.read_bytes() == content
    with pytest.raises(FileNotFoundError), storage.local_copy("absent"):
        pass


def die_in_an_upload(remote):
    servers.stay_on_this_machine()
    storage = open_storage(remote["storage"], remote["storage_options"])
    storage.begin("checkpoints/step-00000001", lambda: None)
    with storage.create("checkpoints/step-00000001/model.safetensors") as file:
        file.write(bytes(51 << 20))
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.long
def test_the_parts_of_a_killed_upload_are_cleared_and_no_others(tmp_path, server, remote):
    def unfinished():
        return sorted(each["Key"] for each in server.client.list_multipart_uploads(bucket))

    bucket, _, run = remote["storage"].removeprefix("s3://").partition("/")
    theirs = f"{run}-2/checkpoints/step-00000001/model.safetensors"
    server.client.call_s3("create_multipart_upload", Bucket=bucket, Key=theirs)
    Processes(die_in_an_upload, 1, remote).members[0].join(60)
    assert len(unfinished()) == 2
    in_process(train, tmp_path, 1, 1, remote)
    assert unfinished() == [theirs]
