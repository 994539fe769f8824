import logging

import pytest


@pytest.fixture(autouse=True)
def quiet_and_separate_hosts(tmp_path, monkeypatch):
    """Hosts write to the working directory, and Accelerate keeps its state in the process."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
