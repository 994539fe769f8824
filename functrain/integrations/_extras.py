"""What to say when a host is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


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
