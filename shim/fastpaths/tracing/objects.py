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
_IS_MUTABLE = 1 << 9  # This flag, Py_TPFLAGS_HEAPTYPE, marks a class that Python code has made.
# These versions of `__getattribute__` follow the usual rules, which `Object.find` repeats.
_GENERIC_LOOKUPS: list[object] = [
    cls.__getattribute__ for cls in (object, type, types.SimpleNamespace, types.ModuleType, dict)
]


def symbol_for(trace: Trace, value: Any) -> Symbol:
    """Return the symbol for a real value that is the same for every index."""
    if type(value) in (torch.Tensor, np.ndarray, np.memmap):
        # An array that cannot be traced is refused only if the code goes on to use it.
        with contextlib.suppress(Refusal):
            return Gather.of(trace, value)
    if pandas.is_a(value, "DataFrame", "Series"):
        return Table.of(trace, value)
    if type(value) in (list, tuple, range, dict, collections.OrderedDict):
        return Container(trace, value, value)
    if hf_collators.is_encoding(value):
        return Container(trace, value, trace.context.watch(lambda: value.data))
    return Object(trace, value)


class Container(Symbol):
    """A list, tuple, range or dict of the dataset's, or a tokenizer's `BatchEncoding`.

    `items` is the container itself, or the dict inside a `BatchEncoding`.
    """

    def __init__(self, trace: Trace, example: Any, items: Any) -> None:
        super().__init__(trace, example)
        self._items = items
        self._is_dict = isinstance(items, dict)
        self._is_encoding = items is not example

    def item(self, key: Any) -> Any:
        items = self._items
        if self._is_encoding and type(key) is not str:
            self.refuse("takes a row of")
        start = key.start if type(key) is slice else key
        if type(start) is StandIn:
            if self._is_dict and type(unwrap(key).example) is torch.Tensor:
                self.refuse("looks a tensor up in")  # A tensor is hashed by identity, not value.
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
        if self._is_encoding:  # A `BatchEncoding` also offers its keys as attributes.
            is_attribute = hasattr(type(self.example), name) or name in vars(self.example)
            if not is_attribute:
                return self.item(name)
        return dict_method(self, name)

    def constant(self) -> Any:
        if self._is_dict or type(self._items) is range:
            self.refuse("passes on")
        return type(self._items)(constant(each) for each in self.iterate())

    def converted(self, convert: Callable[[Any], Any]) -> Symbol:
        return stacked(self.trace, self.constant(), convert)


class Object(Symbol):
    """Any other object, such as the dataset itself, a module, a class or a function."""

    def attribute(self, name: str, after: type | None = None) -> Any:
        """Return the attribute. With `after`, return what `super()` finds inside that class."""
        found = self.find(name, after)
        if found is _MISSING:
            self.refuse(f"uses a missing .{name} of")
        return found

    def find(self, name: str, after: type | None = None) -> Any:
        """Look an attribute up in Python's own order, and watch each place that is looked in.

        Return `_MISSING` if the object has no such attribute.
        """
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

        # A data descriptor of the class comes first.
        if type(found) is property and found.fget is not None and not is_class:
            return trace.known(found.fget)(wrap(self))
        if type(found) is types.MemberDescriptorType and not is_class:
            return trace.watched(functools.partial(found.__get__, obj))
        is_data_descriptor = hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")

        # The instance's own dict comes next.
        has_dict = cls.__dictoffset__ != 0
        if has_dict and not (is_class or after or is_data_descriptor):
            in_instance = watch(lambda: vars(obj).get(name, _MISSING))
            if in_instance is not _MISSING:
                return trace.known(in_instance)

        # Any other attribute of the class comes last.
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
        """Return what `cls` or one of its bases defines under this name, without binding it."""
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
        """Return a stand-in for `function` as a method, with `first` as its first argument."""
        return wrap(Method(self.trace, functools.partial(self.trace.known(function), first)))

    def _special_method(self, name: str, doing: str) -> Any:
        """Return a bound special method. Python looks such a method up on the class alone."""
        method = self._class_attribute(self._class(), name)
        if isinstance(self.example, type) or type(method) is not types.FunctionType:
            self.refuse(doing)
        return self._bound(method, wrap(self))

    def call(self, *args: Any, **kwargs: Any) -> Any:
        function = self.example
        trace = self.trace
        if len(args) == 1 and not kwargs:
            argument = unwrap(args[0])
            if isinstance(argument, Picture):
                return argument.given_to(function)
        handler = ALLOWED.get(id(function)) or opener(function)
        if handler is not None:
            return handler(trace, *args, **kwargs)
        if function is super:
            if args:
                return _Super(trace, constant(args[0]), unwrap(args[1]))
            owner, instance = trace.calls[-1]
            return _Super(trace, owner, unwrap(instance))
        if function is getattr or function is hasattr:
            return _get_attribute(function is hasattr, *args)
        if type(function) is types.FunctionType:
            return call_python(trace, function, *args, **kwargs)
        if type(function) is types.MethodType:
            method = self._bound(function.__func__, trace.known(function.__self__))
            return method(*args, **kwargs)
        if type(function) is functools.partial:
            keywords = {name: trace.known(value) for name, value in function.keywords.items()}
            trace.context.guard(function.keywords)
            inner = trace.known(function.func)
            leading = map(trace.known, function.args)
            return inner(*leading, *args, **(keywords | kwargs))
        return self._special_method("__call__", "calls")(*args, **kwargs)

    def item(self, key: Any) -> Any:
        return self._special_method("__getitem__", "indexes")(key)

    def length(self) -> int:
        return operator.index(self._special_method("__len__", "takes the length of")())

    def truth(self) -> bool:
        cls = self._class()
        if self._class_attribute(cls, "__bool__") is not _MISSING:
            answer = self._special_method("__bool__", "branches on")()
            if type(answer) is not bool:
                self.refuse("branches on")
            return answer
        if self._class_attribute(cls, "__len__") is not _MISSING:
            return len(wrap(self)) > 0
        return True

    def arithmetic(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return joined(self, operation, operands)

    def compare(self, operation: Callable[[Any, Any], Any], other: Any) -> bool:
        """Allow `==` and `!=`, but only where they compare by identity."""
        if operation not in (operator.eq, operator.ne) or not self.is_equal_only_to_itself():
            self.refuse("compares")
        if isinstance(other, Object) and other.is_equal_only_to_itself():
            return bool(operation(self.example, other.example))
        if other is None or type(other) is str:
            return operation is operator.ne
        self.refuse("compares")

    def is_equal_only_to_itself(self) -> bool:
        for name in ("__eq__", "__ne__"):
            if self._class_attribute(self._class(), name) is not vars(object)[name]:
                return False
        return True

    def typed_example(self) -> object:
        # `isinstance` reads `__class__`, which a proxy answers with code of its own.
        cls = self._class()
        is_in_python = type(cls.__getattribute__) is types.FunctionType
        if is_in_python or self._class_attribute(cls, "__class__") is not vars(object)["__class__"]:
            self.refuse("asks for the type of")
        return self.example

    def constant(self) -> Any:
        value = self.example
        is_immutable = isinstance(value, type | torch.device) or pandas.is_index(value)
        if not is_immutable:
            self.refuse("passes on")
        return value


class _Super(Symbol):
    """What `super()` returns in a method of the class `owner`."""

    def __init__(self, trace: Trace, owner: type | None, instance: object) -> None:
        super().__init__(trace, super)
        if owner is None or not isinstance(instance, Object):
            self.refuse("calls")
        self._owner = owner
        self._instance = instance

    def attribute(self, name: str) -> Any:
        return self._instance.attribute(name, self._owner)


def _get_attribute(is_hasattr: bool, obj: Any, name: str, default: Any = _MISSING) -> Any:
    """Trace a call of `getattr` or `hasattr`."""
    symbol = unwrap(obj)
    if not isinstance(symbol, Object):
        # Other symbols allow only some attributes, so they cannot tell that one is really missing.
        may_be_missing = is_hasattr or default is not _MISSING
        if may_be_missing or type(obj) is not StandIn or name[:2] == "__":
            raise Refusal(f"asks whether a value has .{name}")
        return getattr(obj, name)
    found = symbol.find(name)
    if is_hasattr:
        return found is not _MISSING
    if found is not _MISSING:
        return found
    if default is _MISSING:
        symbol.refuse(f"uses a missing .{name} of")
    return default
