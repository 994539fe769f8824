"""The gradient of one batch's loss."""

from collections.abc import Callable
from contextlib import ExitStack
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch
from attrs import define
from torch import Tensor

from functrain.core.counts import Count, whole_count
from functrain.errors import ConfigError, MetricError
from functrain.functional.binding import Binding, Bound
from functrain.functional.forward import forward, over_members, plain_kernels
from functrain.functional.tensors import Tensors, widened
from functrain.tensors.autograd import graph_nodes
from functrain.tensors.losses import unpack
from functrain.tensors.torch_private import REENTRANT_NODE, SAVES_INPUTS, version_of

LossFn: TypeAlias = Callable[[Any, Any], Any]
# Only tensors come out of a graph or of vmap, so a count's `summed` is in its key, after its name.
Counted: TypeAlias = dict[tuple[str, bool], Tensor]

# vmap's tensors are gone when the recomputation runs, and a graph would redraw the dropout masks.
_NO_CHECKPOINTING = (
    "activation checkpointing, and other hooks on saved tensors, cannot be combined with "
    "stacked=True or compile=True. Turn off one or the other."
)


class Outcome(NamedTuple):
    """What a batch gives. `grads` lacks the parameters that the loss did not use."""

    grads: Tensors
    buffers: Tensors
    metrics: Tensors
    counts: Counted


@define
class Gradient:
    binding: Binding
    loss_fn: LossFn
    autocast: torch.dtype | None
    stacked: bool
    stacked_batches: bool
    differentiable: bool
    traced: bool
    _inspected: bool = False

    def __call__(self, params: Tensors, buffers: Tensors, batch: Any) -> Outcome:
        inputs = {name: self._input(params[name]) for name in self.binding.trainable}
        params = params | inputs
        versions = list(map(version_of, params.values()))
        # The backward pass is inside too, since activation checkpointing runs the module again.
        with torch.enable_grad(), Bound(self.binding) as bound:
            if self.stacked or self.traced or self.differentiable:
                (metrics, counts), buffers = self._transformed(bound, params, buffers, batch)
            else:
                (metrics, counts), buffers = forward(bound, self._metrics, params, buffers, batch)
            # cuDNN repacks a recurrent layer's weights, which looks like a change and is none.
            changed = versions != list(map(version_of, params.values()))
            if changed and not self.binding.recurrent:
                raise ConfigError(
                    "the forward pass changed a parameter in place, and so changed the carry it "
                    "was given. Keep such state in a buffer."
                )
            # Members share no parameters, so the sum's gradient is each one's own.
            grads = self._backward(
                metrics["loss"].sum() if self.stacked else metrics["loss"], inputs
            )
        return Outcome(widened(grads), _detached(buffers), widened(_detached(metrics)), counts)

    def _input(self, param: Tensor) -> Tensor:
        if self.differentiable and param.requires_grad:
            # A node of its own, in case one parameter was computed from another.
            with torch.enable_grad():
                return param.view_as(param)
        return param.detach().requires_grad_()

    def _transformed(self, bound: Bound, params: Tensors, buffers: Tensors, batch: Any) -> Any:
        with ExitStack() as contexts:
            if self.stacked or self.differentiable:
                contexts.enter_context(plain_kernels(self.binding))
            if self.stacked or self.traced:
                hooks = torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING)
                contexts.enter_context(hooks)
                contexts.push(_explain_checkpointing)
            if self.traced and self.binding.recurrent:
                # oneDNN's LSTM keeps a workspace for its backward pass, which a graph loses.
                onednn = torch.backends.mkldnn
                contexts.callback(setattr, onednn, "enabled", onednn.enabled)
                setattr(onednn, "enabled", False)  # noqa: B010
            if not self.stacked:
                return forward(bound, self._metrics, params, buffers, batch)
            return over_members(
                lambda *own: forward(bound, self._metrics, *own),
                params,
                buffers,
                batch=batch,
                members=len(next(iter(params.values()))),
                own_batches=self.stacked_batches,
            )

    def _metrics(self, batch: Any) -> tuple[Tensors, Counted]:
        model = self.binding.model
        if self.autocast is None:
            return _as_metrics(self.loss_fn(model, batch))
        with torch.autocast(next(model.parameters()).device.type, self.autocast):
            return _as_metrics(self.loss_fn(model, batch))

    def _backward(self, loss: Tensor, inputs: Tensors) -> Tensors:
        if not loss.requires_grad:
            raise ConfigError(
                "the loss does not depend on a trainable parameter. loss_fn must compute it with "
                "the model it is given, and not detach it."
            )
        if not self._inspected:
            _refuse_reentrant(loss)
            self._inspected = True
        slopes = torch.autograd.grad(
            loss, list(inputs.values()), create_graph=self.differentiable, allow_unused=True
        )
        grads = {name: grad for name, grad in zip(inputs, slopes, strict=True) if grad is not None}
        if len(grads) < len(inputs):
            _refuse_reentrant(loss)
        return grads


def _detached(tensors: Tensors) -> Tensors:
    return {name: t.detach() if t.requires_grad else t for name, t in tensors.items()}


def _as_metrics(result: Any) -> tuple[Tensors, Counted]:
    loss, others, counts = unpack(result)
    metrics = {"loss": loss}
    for name, value in others.items():
        _refuse_symbol(name, value)
        if isinstance(value, Real):
            value = loss.new_full(
                (), float(value), dtype=torch.promote_types(loss.dtype, torch.float)
            )
        if not isinstance(value, Tensor) or value.ndim:
            raise MetricError(
                f"metric {name!r} must be one number, got {value!r:.80}. "
                "Reduce it first, for example with .mean()."
            )
        metrics[name] = value if value.is_floating_point() else value.float()
    return metrics, {(name, each.summed): _as_tensor(name, each) for name, each in counts.items()}


def _as_tensor(name: str, count: Count) -> Tensor:
    """A number stays on the host, where reading it back waits for nothing."""
    _refuse_symbol(name, count.value)
    if isinstance(count.value, Tensor) and not count.value.ndim:
        return count.value.detach()
    return torch.full((), whole_count(name, count.value), dtype=torch.int64, device="cpu")


def _refuse_symbol(name: str, value: Any) -> None:
    if isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool):
        raise MetricError(f"with compile=True, keep metric {name!r} a tensor: drop .item()")


def _refuse_reentrant(loss: Tensor) -> None:
    """`autograd.grad` cannot see into a reentrant checkpoint, and may skip it without a word."""
    if any(node.name() == REENTRANT_NODE for node in graph_nodes(loss)):
        raise ConfigError(
            "reentrant activation checkpointing hides gradients from a pure step. "
            "Pass use_reentrant=False to checkpoint()."
        )


def _explain_checkpointing(kind: Any, error: BaseException | None, trace: Any) -> None:
    signs = (_NO_CHECKPOINTING, SAVES_INPUTS)  # torch 2.9 stumbles before it sets its hooks.
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        raise ConfigError(_NO_CHECKPOINTING) from error
