"""botocore's standard and adaptive retries keep `random.random` from when they were imported.

`tests/storage/test_s3.py` fails if they come to keep it under another name.
"""

import sys
from collections.abc import Callable


def back_off_with(draw: Callable[[], float]) -> None:
    """For the clients that exist already, too."""
    backoff = getattr(sys.modules.get("botocore.retries.standard"), "ExponentialBackoff", None)
    if backoff is not None and "_random" not in vars(backoff):
        backoff._random = property(lambda _: draw, lambda _, given: None)
