"""Each host under its own FSDP, on two gloo ranks."""

import os
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import compare_versions
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import functrain as ft
from functrain import errors, policies
from functrain.core.effects import Restore
from functrain.distributed.dtensor import is_sharded
from tests.integrations.hosts import HOSTS, SCORE, Module, join_as_a_launcher_would
from tests.integrations.learning import Learner
from tests.ranks import run_ranks


class ShardedModule(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class FirstFSDP(FSDPStrategy):
    """Lightning's own class insists on a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class FirstFSDPLearner(Learner):
    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.model):
            return {name: each.tolist() for name, each in self.model.named_parameters()}


def lightning_job(sharded, **options):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded)
    job = Learner(host_options={"strategy": strategy}, **options)
    job.module = ShardedModule
    return job


def first_fsdp_job(sharded, **options):
    kind, environment = "sharded" if sharded else "full", LightningEnvironment()
    strategy = FirstFSDP(state_dict_type=kind, cluster_environment=environment)
    return FirstFSDPLearner(host_options={"strategy": strategy}, **options)


def accelerate_job(sharded, **options):
    """As `accelerate launch --use_fsdp` would, except that Accelerate heeds that only on GPUs."""
    kind = "SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT"
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_STATE_DICT_TYPE=kind)
    initialize = getattr(AcceleratorState.__init__, "original", AcceleratorState.__init__)

    def as_on_gpus(self, *arguments, fsdp_plugin=None, **keywords):
        initialize(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    as_on_gpus.original, AcceleratorState.__init__ = initialize, as_on_gpus
    return Learner(**options)


JOBS = {
    "lightning": ("lightning", lightning_job),
    "lightning with FSDP1": ("lightning", first_fsdp_job),
}
if compare_versions("accelerate", ">=", "1.13"):
    JOBS |= {name: (name, accelerate_job) for name in ("transformers", "accelerate")}
RATE = policies.follow_schedule(lambda step: 0.1 / (step + 1))
LATEST = policies.keep_latest(ft.every(steps=2))


def version_with_an_older_accelerate(package):
    return "1.12.0" if package == "accelerate" else version(package)


def another_class(name, make, sharded, folder):
    def train(steps, **options):
        job = make(sharded, options=options)
        if steps > 2:
            job.optimizer = lambda: torch.optim.RMSprop(job.model.parameters())
            job.host_options |= {"optim": "rmsprop"} if name == "transformers" else {}
        HOSTS[name](ft.chain(RATE, LATEST, policies.stop_after(steps=steps)), folder, job)
        return job

    train(2)
    with pytest.raises(errors.ProgramChanged, match=r"optimizer.class +AdamW -> RMSprop"):
        train(3)
    assert train(3, accept=["optimizer.*"]).embedding.state.step == 3


def trial(layout, sharded, folder):
    name, make = JOBS[layout]

    def train(run, steps, *others, rate=RATE):
        job = make(sharded, scores={2: 1.0})
        HOSTS[name](ft.chain(rate, policies.stop_after(steps=steps), *others), folder / run, job)
        if not isinstance(job, FirstFSDPLearner):
            assert is_sharded(job.model.head.weight)
        return job.weights()

    def best(**options):
        top = policies.keep_top_k(SCORE, k=1, **options)
        return policies.evaluate(ft.every(steps=1)), top, policies.restore_best(SCORE)

    back = policies.request(ft.every(steps=4), Restore("step-00000003", weights_only=False))
    without_the_fourth = policies.follow_schedule(lambda step: 0.1 / (step + 1 + (step > 2)))
    handlers = {ft.EnterStage: print}
    with pytest.raises(errors.ConfigError, match=r"EnterStage cannot work under .*(FSDP|Parallel)"):
        HOSTS[name](RATE, folder / "staged", make(sharded, options={"handlers": handlers}))
    if make is accelerate_job:
        with (
            mock.patch("importlib.metadata.version", version_with_an_older_accelerate),
            pytest.raises(errors.ConfigError, match=r"before version 1\.13"),
        ):
            HOSTS[name](RATE, folder / "older", make(sharded))
    another_class(name, make, sharded, folder / "edited")
    return {
        "two steps": train("resumed", 2, LATEST),
        "resumed": train("resumed", 4, LATEST),
        "unbroken": train("unbroken", 4, policies.stages({"only": ft.chain()})),
        "best of weights": train("weights", 4, *best(weights_only=True)),
        "best of all": train("all", 4, *best(weights_only=False)),
        "rolled back": train("back", 5, policies.keep_latest(ft.every(steps=3)), back),
        "rolled back, by hand": train("by-hand", 4, rate=without_the_fourth),
    }


def ignite_trial(folder):
    job = Learner()
    fully_shard(job.model)
    with pytest.raises(errors.ConfigError, match=r"'model' is sharded, as by FSDP2.*Ignite"):
        HOSTS["ignite"](LATEST, folder, job)


def all_trials(folder):
    join_as_a_launcher_would()
    ignite_trial(folder / "ignite")
    return {
        (layout, sharded): trial(layout, sharded, folder / f"{layout}-{sharded}")
        for layout in JOBS
        for sharded in (True, False)
        if sharded or "FSDP1" not in layout  # torch crashes as it gathers FSDP1's on the CPU
    }


@pytest.mark.long
def test_a_sharded_host_resumes_restores_its_best_and_rolls_back_or_is_refused(tmp_path):
    first, second = run_ranks(all_trials, 2, tmp_path, timeout=300)
    assert first == second
    for case, found in first.items():
        assert found["resumed"] == found["unbroken"] != found["two steps"], case
        assert found["best of weights"] == found["best of all"] == found["two steps"], case
        assert found["rolled back"] == found["rolled back, by hand"], case
