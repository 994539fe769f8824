"""Changes to one of a host's objects that last for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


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
