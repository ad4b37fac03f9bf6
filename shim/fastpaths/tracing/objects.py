"""Objects that are the same for every index: the dataset, its configuration, modules and functions.

The code may read them and call their Python methods. Whatever it reads is watched.
"""

import collections
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shim.fastpaths.tracing.frames import Table
from shim.fastpaths.tracing.functions import ALLOWED, call_python
from shim.fastpaths.tracing.gathers import Gather
from shim.fastpaths.tracing.items import dict_method, joined, look_up
from shim.fastpaths.tracing.pictures import Picture, opener
from shim.fastpaths.tracing.rows import stacked
from shim.fastpaths.tracing.trace import (
    Method,
    Refusal,
    StandIn,
    Symbol,
    Trace,
    constant,
    is_atom,
    unwrap,
    wrap,
)
from shim.patches import hf_collators, pandas

_MISSING = object()
_MAX_CONFIGURATION = 256  # A longer list or dict is data, which is only looked into by the index.
_GENERIC_LOOKUPS: list[object] = [
    cls.__getattribute__ for cls in (object, type, types.SimpleNamespace, types.ModuleType, dict)
]


def symbol_for(trace: Trace, value: Any) -> Symbol:
    if type(value) in (torch.Tensor, np.ndarray, np.memmap):
        with contextlib.suppress(Refusal):  # That may wait until the code uses it.
            return Gather.of(trace, value)
    if pandas.is_a(value, "DataFrame", "Series"):
        return Table.of(trace, value)
    if type(value) in (list, tuple, range, dict, collections.OrderedDict):
        return Container(trace, value, value)
    if hf_collators.is_encoding(value):
        return Container(trace, value, trace.context.watch(lambda: value.data))
    return Object(trace, value)


class Container(Symbol):
    def __init__(self, trace: Trace, example: Any, items: Any) -> None:
        super().__init__(trace, example)
        self._items, self._is_dict = items, isinstance(items, dict)

    def item(self, key: Any) -> Any:
        items = self._items
        if items is not self.example and type(key) is not str:
            self.refuse("takes a row of")
        if type(key.start if type(key) is slice else key) is StandIn:
            if self._is_dict and type(unwrap(key).example) is torch.Tensor:
                self.refuse("looks a tensor up in")  # Its hash is not its value's.
            return look_up(self.trace, items, key)
        if type(key) is slice and type(items) is not range:
            return type(items)(self.iterate())[constant(key)]
        return self.trace.watched(functools.partial(operator.getitem, items, constant(key)))

    def length(self) -> int:
        return int(self.trace.context.watch(self._items.__len__, by_value=True))

    def truth(self) -> bool:
        return self.length() > 0

    def _contents(self) -> tuple[Any, ...]:
        if len(self._items) > _MAX_CONFIGURATION:
            self.refuse("goes through all of")
        self.trace.context.guard(self._items.keys() if self._is_dict else self._items)
        return tuple(self._items)

    def iterate(self) -> Iterator[Any]:
        return iter([self.trace.known(each) for each in self._contents()])

    def contains(self, key: Any) -> bool:
        # Anything but an atom has an `==` or a hash that may run the user's code.
        if not is_atom(key) or not all(map(is_atom, self._contents())):
            self.refuse("searches")
        return key in self._items

    def typed_example(self) -> object:
        return self.example

    def attribute(self, name: str) -> Any:
        if not self._is_dict:
            self.refuse(f"uses .{name} of")
        is_key = self._items is not self.example and not hasattr(type(self.example), name)
        return (
            self.item(name)
            if is_key and name not in vars(self.example)
            else dict_method(self, name)
        )

    def constant(self) -> Any:
        if self._is_dict or type(self._items) is range:
            self.refuse("passes on")
        return type(self._items)(constant(each) for each in self.iterate())

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        return stacked(self.trace, self.constant(), convert)


class Object(Symbol):
    def attribute(self, name: str, after: type | None = None) -> Any:
        """With `after`, this is what `super()` finds in that class's method."""
        if (found := self.find(name, after)) is _MISSING:
            self.refuse(f"uses a missing .{name} of")
        return found

    def find(self, name: str, after: type | None = None) -> Any:
        obj = self.example
        trace = self.trace
        watch = trace.context.watch
        cls = self._class()
        is_class = isinstance(obj, type)
        if name.startswith("__") and name not in ("__getitem__", "__len__", "__call__", "__bool__"):
            self.refuse(f"uses .{name} of")
        if cls.__getattribute__ not in _GENERIC_LOOKUPS:
            self.refuse(f"uses .{name} of")
        found = self._class_attribute(cls, name, after)
        if is_class:
            if found is not _MISSING or after:  # The metaclass has a say in the result.
                self.refuse(f"uses .{name} of")
            found = self._class_attribute(obj, name)
        if type(found) is property and found.fget is not None and not is_class:
            return trace.known(found.fget)(wrap(self))
        if type(found) is types.MemberDescriptorType and not is_class:
            return trace.watched(functools.partial(found.__get__, obj))
        is_data_descriptor = hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")
        if not (is_class or after or is_data_descriptor) and cls.__dictoffset__ != 0:
            own = watch(lambda: vars(obj).get(name, _MISSING))
            if own is not _MISSING:
                return trace.known(own)
        if found is _MISSING:
            if hasattr(cls, "__getattr__") or is_class or isinstance(obj, types.ModuleType):
                self.refuse(f"uses a computed .{name} of")
            return _MISSING
        if type(found) is staticmethod:
            return trace.known(found.__func__)
        if type(found) is classmethod:
            return self._bound(found.__func__, trace.known(obj if is_class else cls))
        if type(found) is types.FunctionType:
            return trace.known(found) if is_class else self._bound(found, wrap(self))
        if hasattr(type(found), "__get__"):
            self.refuse(f"uses .{name} of")
        return trace.known(found)

    def _class(self) -> type:
        return self.trace.context.watch(functools.partial(type, self.example))

    def _class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """What `cls` or one of its bases defines under this name. It is not bound."""
        classes = cls.__mro__
        if after is not None:
            classes = classes[classes.index(after) + 1 :]
        for each in classes:
            if each.__flags__ & _IS_MUTABLE:
                self.trace.context.watch(functools.partial(vars(each).get, name))
            if name in vars(each):
                return vars(each)[name]
        return _MISSING

    def _bound(self, function: object, first: object) -> Any:
        return wrap(Method(self.trace, functools.partial(self.trace.known(function), first)))

    def _special(self, name: str, doing: str) -> Any:
        """Python looks a special method up on the class alone."""
        method = self._class_attribute(self._class(), name)
        if isinstance(self.example, type) or type(method) is not types.FunctionType:
            self.refuse(doing)
        return self._bound(method, wrap(self))

    def call(self, *args: Any, **kwargs: Any) -> Any:
        function, trace = self.example, self.trace
        if len(args) == 1 and not kwargs and isinstance(picture := unwrap(args[0]), Picture):
            return picture.given_to(function)
        if (allowed := ALLOWED.get(id(function)) or opener(function)) is not None:
            return allowed(trace, *args, **kwargs)
        if function is super:
            owner, first = (constant(args[0]), args[1]) if args else trace.calls[-1]
            return _Super(trace, owner, unwrap(first))
        if function is getattr or function is hasattr:
            return _get_attribute(function is hasattr, *args)
        if type(function) is types.FunctionType:
            return call_python(trace, function, *args, **kwargs)
        if type(function) is types.MethodType:
            return self._bound(function.__func__, trace.known(function.__self__))(*args, **kwargs)
        if type(function) is functools.partial:
            given = {name: trace.known(value) for name, value in function.keywords.items()}
            trace.context.guard(function.keywords)
            return trace.known(function.func)(
                *map(trace.known, function.args), *args, **given | kwargs
            )
        return self._special("__call__", "calls")(*args, **kwargs)

    def item(self, key: Any) -> Any:
        return self._special("__getitem__", "indexes")(key)

    def length(self) -> int:
        return operator.index(self._special("__len__", "takes the length of")())

    def truth(self) -> bool:
        cls = self._class()
        if self._class_attribute(cls, "__bool__") is not _MISSING:
            answer = self._special("__bool__", "branches on")()
            if type(answer) is not bool:
                self.refuse("branches on")
            return answer
        if self._class_attribute(cls, "__len__") is not _MISSING:
            return len(wrap(self)) > 0
        return True

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return joined(self, operation, operands)

    def compare(self, operation: Callable[[Any, Any], Any], other: Any) -> bool:
        """This allows only `==` and `!=` that come down to `is`."""
        if operation not in (operator.eq, operator.ne) or not self.is_equal_only_to_itself():
            self.refuse("compares")
        if isinstance(other, Object) and other.is_equal_only_to_itself():
            return bool(operation(self.example, other.example))
        if other is None or type(other) is str:
            return operation is operator.ne
        self.refuse("compares")

    def is_equal_only_to_itself(self) -> bool:
        names = ("__eq__", "__ne__")
        return all(self._class_attribute(self._class(), x) is vars(object)[x] for x in names)

    def typed_example(self) -> object:
        # `isinstance` reads `__class__`, which a proxy answers with code of its own.
        cls = self._class()
        is_in_python = type(cls.__getattribute__) is types.FunctionType
        if is_in_python or self._class_attribute(cls, "__class__") is not vars(object)["__class__"]:
            self.refuse("asks for the type of")
        return self.example

    def constant(self) -> Any:
        is_immutable = isinstance(self.example, type | torch.device) or pandas.is_index(
            self.example
        )
        if not is_immutable:
            self.refuse("passes on")
        return self.example


_IS_MUTABLE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: a class that Python code has made.


class _Super(Symbol):
    def __init__(self, trace: Trace, owner: type | None, instance: object) -> None:
        super().__init__(trace, super)
        if owner is None or not isinstance(instance, Object):
            self.refuse("calls")
        self._owner, self._instance = owner, instance

    def attribute(self, name: str) -> Any:
        return self._instance.attribute(name, self._owner)


def _get_attribute(only_asks: bool, obj: Any, name: str, default: Any = _MISSING) -> Any:
    if not isinstance(symbol := unwrap(obj), Object):
        if only_asks or default is not _MISSING or type(obj) is not StandIn or name[:2] == "__":
            raise Refusal(f"asks whether a value has .{name}")
        return getattr(obj, name)
    found = symbol.find(name)
    if only_asks:
        return found is not _MISSING
    if found is not _MISSING:
        return found
    if default is _MISSING:
        symbol.refuse(f"uses a missing .{name} of")
    return default
