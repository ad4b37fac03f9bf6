"""Wrapping a class's method for a while, in the company of other libraries that do the same."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import wrapt

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A wrapper is given the wrapped function, the instance, and the arguments of the call.
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]
_PROXY = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)  # wrapt 1 has only the second.


class _BoundLayer(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """What another library gets, and later puts back, when it saves the patched attribute."""


class _Layer(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundLayer


def _is_ours(function: object) -> bool:
    return type(function) in (_Layer, _BoundLayer)


def _without_ours(function: Any) -> Any:
    while _is_ours(function):
        function = function.__wrapped__
    return function


class Hook:
    """A wrapper around `owner.name` that can be taken out from anywhere in a chain of wrappers."""

    def __init__(self, owner: type | types.ModuleType, name: str, wrapper: Wrapper) -> None:
        self._owner = owner
        self._name = name
        self._wrapper = wrapper
        self._layer: Any = None

    def install(self) -> None:
        """Put the wrapper in, unless it is there. Another library's undo may have removed it."""
        top = vars(self._owner)[self._name]
        if self._layer is None or self._layer.__wrapped__ is not top:
            if _is_ours(top) or any(_is_ours(inner) for inner, _ in _links(top, set())):
                return
            self._layer = _Layer(top, self._wrapper)
        setattr(self._owner, self._name, self._layer)

    def remove(self) -> None:
        """Take out our wrapper, and leave every other.

        The function that we once wrapped is never simply written back, since another library may
        have changed the chain of wrappers in the meantime.
        """
        top = vars(self._owner)[self._name]
        if _is_ours(top):
            setattr(self._owner, self._name, _without_ours(top))
            return
        for inner, relink in _links(top, set()):
            if _is_ours(inner):
                relink(_without_ours(inner))
        # Lightning keeps what it wrapped in another attribute of the class, to restore it later.
        for name, value in list(vars(self._owner).items()):
            if name.endswith(self._name) and _is_ours(value):
                setattr(self._owner, name, _without_ours(value))


class SharedHooks:
    """Some hooks that are in place while any thread is in `call`."""

    def __init__(self, *hooks: Hook) -> None:
        self._hooks = hooks
        self._holders: set[object] = set()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        holder = object()
        try:
            self._holders.add(holder)
            for hook in self._hooks:
                hook.install()
            return function(*args)
        finally:
            try:
                self._release(holder)
            except BaseException:  # A Ctrl-C has landed there, and must leave no hook in place.
                self._release(holder)
                raise

    def _release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            for hook in self._hooks:
                hook.remove()


def _links(
    function: Callable[..., Any], seen: set[int]
) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Yield each function that `function` wraps, at any depth, and a way to replace it there."""
    if id(function) in seen:
        return
    seen.add(id(function))
    places: list[tuple[Any, str]] = []
    if issubclass(type(function), _PROXY):
        places = [(function, "__wrapped__")]
    elif type(function) is types.FunctionType:
        cells = [(cell, "cell_contents") for cell in function.__closure__ or ()]
        places = [(function, "__wrapped__"), *cells]
    for holder, name in places:
        inner = None
        # The attribute may be missing, or the cell may be empty.
        with contextlib.suppress(AttributeError, ValueError):
            inner = getattr(holder, name)
        if callable(inner):
            yield inner, functools.partial(setattr, holder, name)
            yield from _links(inner, seen)
