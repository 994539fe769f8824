"""Lightning is published twice, and each copy knows only its own classes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_PACKAGES = {
    "lightning": {"pytorch": "lightning.pytorch", "fabric": "lightning.fabric"},
    "pytorch_lightning": {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"},
}


def classes(path: str) -> tuple[Any, ...]:
    """The class that is `lightning.<path>`, from each copy that is installed."""
    half, *modules, name = path.split(".")
    installed = [package for package in _PACKAGES if find_spec(package)] or ["lightning"]
    return tuple(
        getattr(import_module(".".join([_PACKAGES[package][half], *modules])), name)
        for package in installed
    )
