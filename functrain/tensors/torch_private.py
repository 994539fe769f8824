"""Every private name of torch's that functrain uses, but for those of the compiler.

None has a public form that does the same as fast. `tests/tensors/test_torch_private.py` says which
one a new torch has changed. Getters and aliases, unlike functions, cost a step no Python call.
"""

from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import nn
from torch.utils.data._utils.pin_memory import pin_memory as pin_memory

# Keys of a module's `__dict__`. The public iterators skip tied tensors and repeated children.
PARAMETERS, BUFFERS = "_parameters", "_buffers"
parameters_of, buffers_of, children_of = map(attrgetter, (PARAMETERS, BUFFERS, "_modules"))
forward_hooks_of = attrgetter("_forward_pre_hooks", "_forward_hooks")
backward_hooks_of = attrgetter("_backward_pre_hooks", "_backward_hooks")
MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}
GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
# A tensor's, or None: those that get its gradient, and those that run once its `.grad` is set.
gradient_hooks_of = attrgetter("_backward_hooks")
accumulation_hooks_of = attrgetter("_post_accumulate_grad_hooks")
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")
# Where a recurrent layer lists its parameters again, whenever they are other objects.
RECURRENT_WEIGHTS = "_flat_weights", "_flat_weight_refs"
# How a module takes part in its own loading: by hooks, or by overriding this method.
load_hooks_of = attrgetter("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
LOAD_OWN_STATE = "_load_from_state_dict"

# The child in which a wrapper keeps the user's module.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
# Activation checkpointing's autograd functions: the reentrant one's node, and torch 2.9's other.
REENTRANT_NODE, SAVES_INPUTS = "CheckpointFunctionBackward", "_NoopSaveInputs"

# Attributes: the layers' versions on a state dict, and what a scheduler's `get_last_lr` returns.
LAYER_VERSIONS, LAST_RATES = "_metadata", "_last_lr"

version_of = attrgetter("_version")  # It rises with each change in place.
# `indices()` and `values()` refuse a sparse tensor that is not coalesced.
sparse_indices, sparse_values = methodcaller("_indices"), methodcaller("_values")
mps_generator_of = methodcaller("_get_default_mps_generator")
is_lost_in_fork = methodcaller("_is_in_bad_fork")  # Of a backend, such as `torch.cuda`.
file_writer_of = methodcaller("_get_file_writer")  # A `SummaryWriter`'s, reopened if it was closed.

fused_adam = torch._fused_adam_
FOREACH: dict[str, Any] = {
    name.removeprefix("_foreach_"): function
    for name, function in vars(torch).items()
    if name.startswith("_foreach_")
}

# An attribute of a tensor-parallel parameter that DDP has replaced with its local shard.
HIDDEN_SHARD = "_st_info"


def fsdp_meshes(module: Any) -> list[Any]:
    """The meshes over which an FSDP2 module averages. Its parameters' may have more dimensions."""
    state = module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # torch 2.9
    return [group.mesh_info.mesh for group in groups if group is not None]


def divisor_of(node: Any) -> float | None:
    """What a node of the autograd graph divides by, if it takes a mean or divides by a constant."""

    def saved(name: str) -> Any:
        # A checkpointed one would be computed again, and that of a DTensor is only a part.
        is_there = hasattr(type(node), f"_saved_{name}")
        if not is_there or getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
            return None
        value = getattr(node, f"_saved_{name}")
        return value if type(value) is torch.Tensor and not value.requires_grad else None

    kind = type(node).__name__.partition("Backward")[0]
    if kind == "Mean":
        return float(node._saved_self_sym_numel)
    if kind == "Div":
        return None if (other := saved("other")) is None else float(other)
    if getattr(node, "_saved_reduction", None) != 1:  # which stands for "mean"
        return None
    if kind.startswith("NllLoss"):
        return None if (total := saved("total_weight")) is None else float(total)
    return None if (target := saved("target")) is None else float(target.numel())


def averaged_by(ddp: Any) -> int:
    """How many parameters DDP averages the gradients of."""
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


#: The bases of all dropout layers and of all BatchNorms.
TRAINS_DIFFERENTLY = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


def has_scheduler(optimizer: object) -> bool:
    """Whether any of torch's schedulers but `ReduceLROnPlateau` was built on it."""
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")


def as_forward_of(ddp: Any, compute: Any) -> Any:
    """What `compute` returns, with DDP waiting for its backward pass as for its module's."""
    ddp._pre_forward(None)
    return ddp._post_forward(compute())
