"""The private names of torch.distributed that functrain uses. None has a public form."""

from datetime import timedelta
from typing import Any


def timeout_of(group: Any) -> timedelta:
    """The timeout that the user gave a process group, or else that of its store."""
    options = (getattr(group._get_backend(each), "options", None) for each in group._device_types)
    timeouts: list[timedelta] = [each._timeout for each in options if each is not None]
    return max(timeouts, default=group.get_group_store().timeout)


def flattened(mesh: Any) -> Any:
    """One group for a mesh of several dimensions. Every process must ask, and torch keeps it."""
    return mesh._flatten().get_group()
