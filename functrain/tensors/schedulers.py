"""Learning-rate schedulers: torch's, and those of other libraries such as timm and Ignite."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from functrain.tensors.param_groups import bare, built_with, is_optimizer, set_value


def is_kind_of_scheduler(kind: type) -> bool:
    is_named_so = any("Scheduler" in each.__name__ for each in kind.__mro__)
    return is_named_so and hasattr(kind, "state_dict")


def is_scheduler(value: object) -> bool:
    is_one = is_kind_of_scheduler(type(value)) and not is_optimizer(value)
    return is_one and driven_by(value) is not None


def driven_by(scheduler: Any) -> Any:
    """Its optimizer, without wrappers."""
    optimizer = getattr(scheduler, "optimizer", None)
    if isinstance(optimizer, list) and optimizer:  # Ignite's has one for each group
        optimizer = optimizer[0]
    return bare(optimizer) if is_optimizer(optimizer) else None


def schedulers_of(optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: each for name, each in objects.items() if is_scheduler(each)}
    return {name: each for name, each in found.items() if driven_by(each) is bare(optimizer)}


def schedulers_in(value: Any) -> Iterator[Any]:
    """This scheduler, and each one inside it."""
    if is_scheduler(value):
        yield value
        for held in vars(value).values():
            inside = held if isinstance(held, list | tuple) else [held] * _is_wrapper(value)
            for each in inside:
                yield from schedulers_in(each)


def _is_wrapper(scheduler: Any) -> bool:
    return not isinstance(scheduler, LRScheduler)


def take_up_new_groups(scheduler: Any) -> None:
    """torch's have an entry for each group. One that was added since is treated as the first is."""
    for each in (e for e in schedulers_in(scheduler) if not _is_wrapper(e)):
        groups = each.optimizer.param_groups
        known = len(getattr(each, "base_lrs", groups))
        for group in groups[known:]:
            each.base_lrs.append(built_with(group, "lr"))
        for name in ("lr_lambdas", "min_lrs"):
            if entries := getattr(each, name, None):
                entries += entries[:1] * (len(groups) - len(entries))
        set_rates_again(each, known)


def set_rates_again(scheduler: Any, first_group: int = 0) -> None:
    """Only a function of the step can say what the rates are now, without taking a step."""
    if isinstance(scheduler, LambdaLR):
        rows = zip(
            scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False
        )
        for group, base, factor in list(rows)[first_group:]:
            set_value(group, "lr", float(base * factor(scheduler.last_epoch)))
