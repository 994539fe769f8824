"""Whether the prepared loader that a loop reads has gone on from its place in mid-epoch."""

from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler, SubsetRandomSampler

from functrain.core.checks import counted
from functrain.core.state import TrainState
from functrain.data import parts


def objections(loader: Any, state: TrainState) -> list[str]:
    if loader is None or getattr(loader, "use_stateful_dataloader", False):
        return []
    where = f"the run was saved {counted(state.batch, 'step')} into epoch {state.epoch}"
    inside = [loader, *parts.nested(loader.sampler, loader.batch_sampler)]
    if not any(getattr(each, "skip_batches", 0) for each in inside):
        advice = "Use runner.batches(loader), or accelerator.skip_first_batches"
        return [f"{where}, and the loop reads its loader from the start. {advice}"]
    shuffling = (e for e in inside if isinstance(e, RandomSampler | SubsetRandomSampler))
    if not all(isinstance(each, SeedableRandomSampler) for each in shuffling):
        advice = "Give the Accelerator DataLoaderConfiguration(use_seedable_sampler=True)"
        return [f"{where}, and its loader has another order now. {advice}"]
    return []
