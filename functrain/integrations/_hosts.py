"""What every adapter needs: importing its host, changing it for a while, reading its metrics."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

from functrain.errors import ConfigError


@contextmanager
def requires(extra: str, *packages: str) -> Iterator[None]:
    """Turn the absence of one of these top-level packages into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in packages:
            raise
        raise ModuleNotFoundError(
            f"functrain.integrations.{extra} needs the package {missing}. In your clone of "
            f'functrain, run: pip install ".[{extra}]"',
            name=missing,
        ) from error


@contextmanager
def overridden(owner: object, changes: Mapping[str, Any]) -> Iterator[None]:
    """Give this instance these attributes, and afterwards its own or its class's again."""
    before = {name: vars(owner)[name] for name in changes if name in vars(owner)}
    vars(owner).update(changes)
    try:
        yield
    finally:
        for name in changes:
            del vars(owner)[name]
        vars(owner).update(before)


def instead(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, calls of this method go to `wrapper`, with the original first."""
    return overridden(owner, {name: partial(wrapper, getattr(owner, name))})


def instead_once(owner: object, name: str, wrapper: Callable[..., Any]) -> ExitStack:
    """The same for the next call alone. Closing it cancels that."""
    stack, original = ExitStack(), getattr(owner, name)

    def once(*arguments: Any, **keywords: Any) -> Any:
        stack.close()
        return wrapper(original, *arguments, **keywords)

    stack.enter_context(overridden(owner, {name: once}))
    return stack


def call_early(owner: object, hook: str, call: Callable[..., object], *arguments: Any) -> ExitStack:
    """Make the `call` of a hook that the host is about to call, and have the host's do nothing."""
    call(*arguments)
    return instead_once(owner, hook, lambda *arguments, **keywords: None)


def is_users(owner: object, hook: str, *packages: str) -> bool:
    """Whether this hook's code is from none of these packages."""
    method = getattr(owner, hook)
    while isinstance(method, partial) and method.args and callable(method.args[-1]):
        method = method.args[-1]  # which `instead` has wrapped
    module = getattr(method, "__module__", None) or ""
    return module.partition(".")[0] not in (*packages, "functrain")


def handler_under_sharding(host: str) -> ConfigError:
    return ConfigError(
        f"a handler of EnterStage cannot work under {host}, which cannot load a checkpoint made "
        "just after more parameters began to train. Use stages with no handler, or train with "
        "functrain.Runner and FSDP2."
    )


def numbers_in(metrics: Any) -> Any:
    """A host's metrics without those that cannot be monitored, such as a confusion matrix."""
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: numbers_in(value)
        for name, value in metrics.items()
        if isinstance(value, Real | Mapping) or math.prod(getattr(value, "shape", (0,))) == 1
    }


def only_numbers(evaluate: Any) -> Any:
    """An evaluator, or a dict of them, whose results pass through `numbers_in`."""
    if isinstance(evaluate, Mapping):
        return {name: only_numbers(each) for name, each in evaluate.items()}
    return lambda: numbers_in(evaluate())
