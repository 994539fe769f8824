"""`stall_seconds` in each host, in real processes that mostly sleep, and so run at once."""

import multiprocessing
import os
import time

from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies
from tests.integrations import hosts
from tests.integrations.hosts import HOSTS, Job
from tests.ranks import in_process

STALL = 3.0
POLICY = ft.chain(
    policies.evaluate(ft.every(steps=2)),
    policies.keep_latest(ft.every(steps=1)),
    policies.stop_after(steps=4),
)


class Hanging(Job):
    """Its evaluation takes longer than a stall, a little at a time. Its fourth update hangs."""

    def __post_init__(self):
        super().__post_init__()
        self.model.register_forward_pre_hook(self.dawdle)

    def dawdle(self, model, arguments):
        if not model.training:
            time.sleep(STALL / 3)
        elif model.updates == 3:
            time.sleep(600)


def score(model, batch):
    return {"score": model(**batch)["logits"]}


def hang(name, folder):
    os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT), 2)
    job, samples = Hanging(options={"stall_seconds": STALL}), hosts.samples
    hosts.samples = lambda batches=None: samples()  # five for validation too
    if name == "lightning":
        job.host_options = {"num_sanity_val_steps": 0}
    elif name == "transformers":
        job.host_options = {"per_device_eval_batch_size": 1}
    else:
        job.options["evaluate"] = lambda: ft.mean_metrics(job.model, DataLoader(samples()), score)
    HOSTS[name](POLICY, folder, job)


def hang_all(root):
    for name, run in HOSTS.items():  # so that no late import is taken for a stall
        run(POLICY, root / "warm-up" / name, Job())
    fork = multiprocessing.get_context("fork")
    children = {name: fork.Process(target=hang, args=(name, root / name)) for name in HOSTS}
    for child in children.values():
        child.start()
    for child in children.values():
        child.join(30)
        child.kill()
    return {name: child.exitcode for name, child in children.items()}


def test_a_slow_evaluation_is_no_stall_and_a_hung_step_exits_with_its_stack(tmp_path):
    assert in_process(hang_all, tmp_path, timeout=240) == dict.fromkeys(HOSTS, 124)
    for name in HOSTS:
        log = (tmp_path / f"{name}.log").read_text()
        assert "no progress for stall_seconds=3" in log and "in dawdle" in log, name
        assert ft.read_state(tmp_path / name).step == 3, name
