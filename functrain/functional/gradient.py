"""The gradient of one batch's loss."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from attrs import define, field
from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.attributes import Pass
from functrain.functional.binding import Binding, Bound, Place
from functrain.functional.forward import (
    Forward,
    aliases,
    forward,
    over_members,
    plain_kernels,
    turned_off,
)
from functrain.functional.hooks import after_hooks
from functrain.functional.reports import Report, as_report
from functrain.functional.tensors import Tensors, widened
from functrain.tensors.autograd import graph_nodes
from functrain.tensors.devices import leading_parameter
from functrain.tensors.torch_private import REENTRANT_NODE, SAVES_INPUTS

LossFn: TypeAlias = Callable[[Any, Any], Any]

# vmap's tensors are gone when the recomputation runs.
_NO_CHECKPOINTING = (
    "activation checkpointing, and other hooks on saved tensors, cannot be combined with "
    "stacked=True. Turn off one or the other."
)


class Outcome(NamedTuple):
    """What a batch gives. `grads` lacks the parameters that the loss did not use."""

    grads: Tensors
    buffers: Tensors
    written: Tensors
    report: Report


@define
class Gradient:
    """`assigned` are the attributes that its forward passes have been seen to assign."""

    binding: Binding
    loss_fn: LossFn
    autocast: torch.dtype | None
    stacked: bool
    stacked_batches: bool
    differentiable: bool
    traced: bool
    assigned: set[Place] = field(factory=set)
    _inspected: bool = False

    def __call__(self, params: Tensors, buffers: Tensors, batch: Any) -> Outcome:
        # The backward pass is inside too, since activation checkpointing runs the module again.
        with torch.enable_grad(), Bound(self.binding) as bound, ExitStack() as contexts:
            lent = self._aliases(params)
            if self.stacked or self.traced or self.differentiable:
                self._choose_kernels(contexts)
            report, buffers, written = self._forward(bound, lent, buffers, batch)
            self.assigned.update(bound.assigned())
            # In torch, an optimizer does not have a parameter that the forward pass has made.
            replaced = bound.replaced(lent) if written and not self.stacked else ()
            inputs = {name: lent[name] for name in self.binding.trainable if name not in replaced}
            # Members share no parameters, so the sum's gradient is each one's own.
            loss = report.means["loss"]
            grads = self._backward(loss.sum() if self.stacked else loss, inputs)
        self._check_written(written, params)
        written = written if self.differentiable else _detached(written)
        grads = after_hooks(self.binding.params, params | written, grads, self.stacked)
        return Outcome(widened(grads), _detached(buffers), written, report.detached())

    def trial(self, tensors: Tensors, attributes: Mapping[Place, Any], batch: Any) -> Pass:
        """One model's forward pass, with these attributes in place of its own."""

        def run(batch: Any) -> Report:
            bound.assign({place: _copy(value) for place, value in attributes.items()})
            return self._report(batch)

        with torch.enable_grad(), Bound(self.binding) as bound:
            params = self._aliases({name: tensors[name] for name in self.binding.params})
            buffers = {name: tensors[name] for name in self.binding.buffers}
            report, buffers, written = forward(bound, run, params, buffers, batch)
            assigned = {place: _copy(value) for place, value in bound.assigned().items()}
        return Pass(report.means["loss"].detach(), tensors | _detached(buffers | written), assigned)

    def _aliases(self, params: Tensors) -> Tensors:
        lent = aliases(params) if self.differentiable else _detached(params)
        for name in self.binding.trainable:
            lent[name].requires_grad_()
        return lent

    def _choose_kernels(self, contexts: ExitStack) -> None:
        if self.stacked or self.differentiable:
            contexts.enter_context(plain_kernels(self.binding))
        if self.stacked:
            hooks = torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING)
            contexts.enter_context(hooks)
            contexts.push(_explain_checkpointing)
        if self.traced and self.binding.recurrent:
            # Their LSTMs keep a workspace for the backward pass, which a graph loses.
            contexts.enter_context(turned_off(torch.backends.mkldnn))
            contexts.enter_context(turned_off(torch.backends.cudnn))

    def _forward(self, bound: Bound, params: Tensors, buffers: Tensors, batch: Any) -> Forward:
        if not self.stacked:
            return forward(bound, self._report, params, buffers, batch)
        stacked: Forward = over_members(
            lambda *own: forward(bound, self._report, *own),
            params,
            buffers,
            batch=batch,
            members=len(next(iter(params.values()))),
            own_batches=self.stacked_batches,
        )
        return stacked

    def _report(self, batch: Any) -> Report:
        model = self.binding.model
        if self.autocast is None:
            return as_report(self.loss_fn(model, batch))
        with torch.autocast(leading_parameter(model.parameters()).device.type, self.autocast):
            return as_report(self.loss_fn(model, batch))

    def _backward(self, loss: Tensor, inputs: Tensors) -> Tensors:
        if not loss.requires_grad:
            raise ConfigError(
                "the loss does not depend on a trainable parameter. loss_fn must compute it with "
                "the model it is given, and not detach it."
            )
        if self.traced or not self._inspected:
            self._inspect(loss)
        slopes = torch.autograd.grad(
            loss, list(inputs.values()), create_graph=self.differentiable, allow_unused=True
        )
        grads = {name: grad for name, grad in zip(inputs, slopes, strict=True) if grad is not None}
        if len(grads) < len(inputs):
            self._inspect(loss)
        return grads

    def _inspect(self, loss: Tensor) -> None:
        """Refuse the ways in which `autograd.grad` would miss a part of the gradient."""
        own = {} if self.differentiable else {id(p): n for n, p in self.binding.params.items()}
        for node in graph_nodes(loss):
            if node.name() == REENTRANT_NODE:
                raise ConfigError(
                    "reentrant activation checkpointing hides gradients from a pure step. "
                    "Pass use_reentrant=False to checkpoint()."
                )
            if name := own.get(id(getattr(node, "variable", None))):
                raise ConfigError(
                    f"the loss uses the parameter {name!r} through a reference from before the "
                    "step, which has the model's first value and not the carry's. Take it from the "
                    "model inside loss_fn. If you mean the first value, detach it."
                )
        self._inspected = True

    def _check_written(self, written: Tensors, params: Tensors) -> None:
        for name, new in written.items():
            if (new.shape, new.dtype) != (params[name].shape, params[name].dtype):
                raise ConfigError(
                    f"the forward pass gave the parameter {name!r} another shape or dtype, which "
                    "its optimizer's state cannot follow. Keep it in a buffer."
                )


def _detached(tensors: Tensors) -> Tensors:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _copy(value: Any) -> Any:
    """With no graph behind it, and safe from what the next pass changes in place."""
    return optree.tree_map(lambda t: t.detach().clone() if isinstance(t, Tensor) else t, value)


def _explain_checkpointing(kind: Any, error: BaseException | None, trace: Any) -> None:
    signs = (_NO_CHECKPOINTING, SAVES_INPUTS)  # torch 2.9 stumbles before it sets its hooks.
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        raise ConfigError(_NO_CHECKPOINTING) from error
