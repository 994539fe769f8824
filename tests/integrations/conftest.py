import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def separate_hosts(tmp_path, monkeypatch):
    """Hosts write to the working directory and the environment, and Accelerate has singletons."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(True)
        GradientState._reset_state()

    monkeypatch.chdir(tmp_path)
    reset()
    with mock.patch.dict(os.environ):
        yield
    reset()
