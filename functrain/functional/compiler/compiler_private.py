"""Every private name of torch's compiler that functrain uses.

The tests of compiled steps use each, so they say when a new torch has changed one.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards as TensorGuards
from torch._C._dynamo.guards import dict_version as dict_version
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource as ConstantSource
from torch._functorch import config as functorch_config
from torch._guards import TracingContext as TracingContext
from torch._inductor import compile_fx as compile_fx
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor as fake_tensor
from torch.distributed.nn import functional as differentiable_collectives
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

without_modes = _disable_current_modes
schema_of = attrgetter("_schema")
PACKS_A_SEQUENCE = "_pack_padded_sequence"


def fake_mode(shape_env: Any) -> fake_tensor.FakeTensorMode:
    """One in which code that asks for a tensor's address fails, and does not read address 0."""
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return fake_tensor.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=shape_env, static_shapes=True
        )


def without_outer_cache() -> Any:
    """AOTAutograd's. Inductor's own still saves the C++ compiler's time."""
    return functorch_config.patch(enable_autograd_cache=False)


def storage_id(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()._cdata


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def finished_work() -> Any:
    """A collective's handle, which has nothing to wait for."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def with_autograd() -> AbstractContextManager[Any]:
    """For an operation's own code, which runs below autograd."""
    return torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


@contextmanager
def as_a_compiler() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling` before they branch on a tensor's values."""
    with (
        _set(torch.compiler, "_is_compiling_flag", True),
        _set(torch.distributions.Distribution, "_validate_args", False),  # as torch.compile does
        # torch.compile cannot take these collectives, and our trace can.
        _set(differentiable_collectives, "_not_supported_under_compile", lambda *_, **__: None),
        # Stock transformers compare their mask with a causal one, only to pick a kernel.
        _set(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_hinted_causal),
    ):
        yield


def _is_hinted_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
