"""A parameter that the forward pass writes to, as a momentum encoder's, is copied first.

The copy goes into the new carry, and the old carry keeps its values.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from functrain.errors import ConfigError
from functrain.functional.tensors import Tensors
from functrain.tensors.torch_private import version_of

_DATA: Any = Tensor.data
_OPERATORS = "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"
_KEEP_VALUES = "requires_grad_", "detach_", "share_memory_"
_IN_PLACE = {f"__{name}__" for name in _OPERATORS} | {
    name for name in dir(Tensor) if name[0] != "_" == name[-1] and name not in _KEEP_VALUES
}
# A write through `.data` leaves no trace, so any use of it counts as one.
_WRITERS = {getattr(Tensor, name) for name in _IN_PLACE} | {_DATA.__get__, _DATA.__set__}


class Writes(TorchFunctionMode):
    """Watches `params`, which are aliases that it may change.

    A tensor of a plain type tells of a write by itself, at no cost to other operations. For those
    of a trace this has to be entered as a mode.
    """

    def __init__(self, params: Tensors) -> None:
        super().__init__()
        self._params = params
        self._versions = {id(param): version_of(param) for param in params.values()}
        self._copied: set[int] = set()
        for param in params.values():
            if type(param) is Tensor:
                param.__class__ = _Lent
                vars(param)["writes"] = self

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _WRITERS and id(args[0]) in self._versions:
            self.copy(args[0])
        return function(*args, **(kwargs or {}))

    def copy(self, param: Tensor) -> None:
        if id(param) not in self._copied:
            self._check(param)
            _DATA.__set__(param, param.detach().clone())
            self._copied.add(id(param))

    def written(self, check: bool) -> Tensors:
        if check and list(map(version_of, self._params.values())) != [*self._versions.values()]:
            for param in self._params.values():
                self._check(param)
        if not self._copied:
            return {}
        return {name: param for name, param in self._params.items() if id(param) in self._copied}

    def _check(self, param: Tensor) -> None:
        if id(param) not in self._copied and version_of(param) != self._versions[id(param)]:
            name = next(name for name, each in self._params.items() if each is param)
            raise ConfigError(
                f"the forward pass changed the parameter {name!r} in place, through a view or a "
                "function, and so changed the carry that it was given. Write through its .data, "
                "or keep it in a buffer."
            )

    def close(self) -> None:
        for param in self._params.values():
            if isinstance(param, _Lent):
                del param.writes
                param.__class__ = Tensor  # type: ignore[assignment]


def _copying(writer: Callable[..., Any]) -> Callable[..., Any]:
    def write(param: "_Lent", *arguments: Any, **options: Any) -> Any:
        param.writes.copy(param)
        return writer(param, *arguments, **options)

    return write


class _Lent(Tensor):
    writes: Writes
    __torch_function__: Any = nn.Parameter.__torch_function__  # which turns the protocol off
    data: Any = property(_copying(_DATA.__get__), _copying(_DATA.__set__))


for _name in _IN_PLACE:
    setattr(_Lent, _name, _copying(getattr(Tensor, _name)))
