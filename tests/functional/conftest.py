import pytest
import torch

from functrain.functional.compiler import inductor


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that were handed to Inductor."""
    seen, real = [], inductor._compile

    def recording(module, *arguments):
        seen.append(module)
        return real(module, *arguments)

    monkeypatch.setattr(inductor, "_compile", recording)
    return seen


@pytest.fixture
def traced(monkeypatch):
    """The graphs that were traced, which then run as they are."""
    seen = []

    def interpreting(module, *arguments):
        seen.append(module)
        return torch.no_grad()(module.forward)

    monkeypatch.setattr(inductor, "_compile", interpreting)
    return seen
