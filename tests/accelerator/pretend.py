"""An accelerator made of the host's memory and the CPU's kernels, with CUDA's rules of conduct.

`install` changes torch for good, so it needs a process of its own. See docs/gpus.md.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from functrain.tensors import devices

NAME = "pretend"
aten = torch.ops.aten

_HOST, _HOST_KEYS = torch.device("cpu"), DispatchKeySet(DispatchKey.CPU)
_POINT_AT = aten.set_.source_Storage_storage_offset
# The host needs their result, or its size.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
_PLAIN = {int, float, bool, type(None)}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# These only describe memory anew, so the CPU's kernels serve as they are.
_VIEWS = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default)
_VIEWS += (aten.unfold.default, aten.view_as_real.default, aten.view_as_complex.default, _POINT_AT)
# For an unknown device, torch would take these apart and miss the fallback.
_WHOLE = (aten.convolution.default, aten.convolution_backward.default, aten.mse_loss.default)
_WHOLE += (aten.native_layer_norm.default, aten.native_dropout.default)
# These it would take apart too, at several times the cost.
_WHOLE += (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mm.default)
_WHOLE += (aten.addmm.default, aten.sqrt.default, aten.sum.dim_IntList, aten.clone.default)
_WHOLE += (aten.gelu.default, aten.gelu_backward.default, aten.linalg_vector_norm.default)
_WHOLE += (aten.add_.Tensor, aten.mul_.Tensor, aten.div_.Tensor, aten.lerp_.Scalar)

_libraries = []  # A registration lasts as long as its library.


class Queue:
    """Work is done at once, but for copies to the host, which arrive with the next wait."""

    def __init__(self):
        self.may_wait, self.arriving, self.bytes_waited_for = True, [], 0

    def wait(self, what="synchronize"):
        if not self.may_wait:
            raise RuntimeError(f"{what} waits for the device")
        while self.arriving:
            target, values = self.arriving.pop(0)
            target.copy_(values)


class Generator(torch.Generator):
    """Like CUDA's, it can swap its state with another, and knows when it was last set."""

    def __init__(self):
        self.state, self.was_set = torch.Generator(), True

    def manual_seed(self, seed):
        self.state.manual_seed(seed)
        self.was_set = True
        return self

    def set_state(self, state):
        self.state.set_state(state)
        self.was_set = True

    def get_state(self):
        return self.state.get_state()

    def graphsafe_set_state(self, other):
        self.state = other.state

    def graphsafe_get_state(self):
        other = Generator()
        other.state = self.state
        return other

    def clone_state(self):
        other = Generator()
        other.set_state(self.get_state())
        return other


queue, generator, _recurrent_stream = Queue(), Generator(), torch.Generator()


@contextmanager
def no_waiting():
    queue.may_wait = False
    try:
        yield
    finally:
        queue.may_wait = True


def is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _form(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


@cache
def _blank(dtype):
    return torch.empty(0, dtype=dtype, device=_HOST)


def as_host(tensor):
    """The same memory, as a tensor of the CPU's."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
    return _blank(tensor.dtype).new().set_(tensor.untyped_storage().memory, *_form(tensor))


def _as_ours(tensor, into=None):
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.memory = memory
    return _POINT_AT.redispatch(_HOST_KEYS, into, storage, *_form(tensor))


def each_tensor(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(each_tensor(function, each) for each in value)
    return _HOST if isinstance(value, torch.device) else value


@contextmanager
def _drawing_from(stream):
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(stream.get_state())
    try:
        yield
    finally:
        stream.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


@cache
def _facts(operator):
    arguments = operator._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return operator._schema.name.split("::")[1], [e.name for e in arguments], written, is_random


def _run(operator, *args, **kwargs):
    name, names, written, is_random = _facts(operator)
    changed = {}

    def lower(argument, tensor):
        is_index = name in _INDEXING and argument == "indices"
        if is_index and (tensor.is_cpu or tensor.dtype == torch.bool):
            queue.wait("a mask, or an index on the host,")
        if not tensor.is_cpu:
            twin = as_host(tensor)
            if argument in written:
                changed[id(twin)] = tensor, twin
            return twin
        is_number = not (tensor.ndim or argument in written or name in ("cat", "stack"))
        if not (is_number or is_index):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        return tensor

    if name in _WAITING:
        queue.wait(name)
    given = dict(zip(names, args, strict=False)) | kwargs
    if any(isinstance(each, int | float) for each in args[:2]) and "other" in names:
        operator = operator.overloadpacket  # Python is handed wrapped numbers unwrapped.
    lowered = {
        key: each if type(each) in _PLAIN else each_tensor(partial(lower, key), each)
        for key, each in given.items()
    }
    with _drawing_from(generator.state) if is_random else nullcontext():
        result = operator(*[lowered.pop(key) for key in names[: len(args)]], **lowered)
    for tensor, twin in changed.values():
        if tensor.shape != twin.shape:
            _as_ours(twin, tensor)
    return each_tensor(lambda t: changed[id(t)][0] if id(t) in changed else _as_ours(t), result)


def _copy(source, target, non_blocking=False):
    to, values = (each if each.is_cpu else as_host(each) for each in (target, source))
    if source.device != target.device and not non_blocking:
        queue.wait("a copy between the host and the device")
        queue.bytes_waited_for += source.nbytes
    if non_blocking and target.is_cpu:
        queue.arriving.append((target.detach(), values.clone()))
        target.detach().zero_()
    else:
        to.copy_(values)
    return target


def _to_copy(tensor, **options):
    """torch would ask for pinned memory to copy into."""
    if options.get("non_blocking") and options.get("device") == _HOST:
        target = torch.empty_like(tensor, dtype=options.get("dtype"), device=_HOST)
        return _copy(tensor, target, non_blocking=True)
    return aten._to_copy.default.redispatch(_HOST_KEYS, tensor, **options)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _as_ours(torch.empty(size, dtype=tensor.dtype, device=_HOST), tensor)
    return tensor


class _Crossing(torch.autograd.Function):
    """To the other side, within what is one kernel on a GPU."""

    @staticmethod
    def forward(context, tensor):
        return _as_ours(tensor.clone()) if tensor.is_cpu else as_host(tensor).clone()

    @staticmethod
    def backward(context, gradient):
        return _Crossing.apply(gradient)


def _lstm(*args):
    """cuDNN's dropout has a stream of its own, which is seeded anew after the generator is set."""
    layers, rate, is_training = args[4:7]
    if layers > 1 and rate and is_training and generator.was_set:
        queue.wait("seeding an LSTM's dropout")
        seed = torch.randint(2**62, (), generator=generator.state, device=_HOST)
        _recurrent_stream.manual_seed(int(seed))
        generator.was_set = False
    with _drawing_from(_recurrent_stream):
        return each_tensor(_Crossing.apply, aten.lstm.input(*each_tensor(_Crossing.apply, args)))


def _autocast_linear(*tensors):
    narrowed = each_tensor(lambda each: each.to(torch.get_autocast_dtype(NAME)), tensors)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*narrowed)


def _backend():
    """What `torch.cuda` is for a GPU. Its streams and events are the CPU's, which do nothing."""
    backend = ModuleType(f"torch.{NAME}")
    for name in ("Stream", "Event", "stream", "current_stream", "set_device"):
        setattr(backend, name, getattr(torch.cpu, name))
    backend.is_available = backend.is_initialized = lambda: True
    backend._is_in_bad_fork = lambda: False
    backend.current_device, backend.device_count = lambda: 0, lambda: 1
    backend.synchronize = lambda device=None: queue.wait()
    backend.set_sync_debug_mode = lambda mode: setattr(queue, "may_wait", mode != "error")
    backend.default_generators, backend.manual_seed_all = (generator,), generator.manual_seed
    backend.get_rng_state = lambda device=0: generator.get_state()
    backend.set_rng_state = lambda state, device=0: generator.set_state(state)
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return backend


def register(namespace, key, kernels):
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # of kernels that are replaced
        for operator, kernel in kernels.items():
            if operator is None:
                library.fallback(kernel, key)
            else:
                library.impl(operator, kernel, key)


def _do_without_an_allocator():
    """A backend in Python can neither pin memory, nor allocate or free a bare storage."""
    empty, deepcopy, resize = torch.empty, Tensor.__deepcopy__, torch.UntypedStorage.resize_

    def free_or_allocate(storage, size):
        """As FSDP does between steps. The memory stays, and only its reported size changes."""
        if storage.device.type != NAME:
            return resize(storage, size)
        storage.size = storage.nbytes = lambda: size
        return storage

    def copy_deeply(tensor, memo):
        if not is_ours(tensor):
            return deepcopy(tensor, memo)
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return memo.setdefault(id(tensor), copy)

    _device_constructors()  # which must note torch's own `empty`, for a default device to apply
    torch.empty = lambda *size, pin_memory=False, **options: empty(*size, **options)
    Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    Tensor.__deepcopy__ = copy_deeply
    torch.UntypedStorage.cpu = lambda storage: getattr(storage, "memory", storage)
    torch.UntypedStorage.resize_ = free_or_allocate


@cache
def install():
    """The device."""
    backend = _backend()
    _setup_privateuseone_for_python_backend(NAME, backend)
    torch.accelerator.synchronize = backend.synchronize
    kernels = {"_copy_from": _copy, "_to_copy": _to_copy, "resize_": _resize}
    kernels |= {each: partial(each.redispatch, _HOST_KEYS) for each in _VIEWS}
    kernels |= {each: partial(_run, each) for each in _WHOLE}
    register("_", "PrivateUse1", {None: _run})
    register("aten", "PrivateUse1", kernels)
    register("aten", "AutogradPrivateUse1", {aten.lstm.input: _lstm})
    register("_", "AutocastPrivateUse1", {None: torch.library.fallthrough_kernel})
    register("aten", "AutocastPrivateUse1", {"linear": _autocast_linear})
    _do_without_an_allocator()
    devices.LIKE_CUDA.add(NAME)
    return torch.device(NAME, 0)
