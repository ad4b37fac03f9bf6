"""Sending one thread's calls of a library's function to a handler of ours. Python 3.11 to 3.14.

Note [Rebinding]
A module's dict is never changed. While calls are handled, the module's class is a subclass that has
a descriptor for the name. That gives out the handler only in the context that asked for it, and
only to an expression such as `torch.tensor(...)`, which calls it at once. Everything else gets the
library's own object: another thread, `from torch import tensor`, `getattr`, pickle, torch.compile
and TorchScript. So no handler of a module's function can be kept, compared or compiled.

A method gets a descriptor in its class. Only an instance in the handled context gives a stand-in.
That may be kept, so it looks for its handler anew at each call, and pickles as any bound method.

Outside that context the descriptors change no behaviour. So threads need no lock to put them in and
take them out: at worst, a call reaches the library's own function.
"""

import contextvars
import dis
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., Any]
# A handler is called with the library's function, and then with the arguments of the call.
Handlers = Mapping["Target", Function]

_NONE: Handlers = {}
_handlers: contextvars.ContextVar[Handlers] = contextvars.ContextVar("handlers", default=_NONE)
_MAX_CALL_SITES = 4096  # Only a program that keeps generating code has more for one function.
_C_CALLABLES = (types.BuiltinFunctionType, types.MethodDescriptorType)


class Target:
    """A function of a module or of a class, whose calls can be handled."""

    def __init__(self, owner: Any, name: str, original: Function) -> None:
        self.name = name
        self.original = original
        # A lazy module gives out such a function from its `__getattr__`, and never stores it.
        self.is_lazy = name not in vars(owner)
        self.binding: _Binding
        if isinstance(owner, type):
            self.binding = _MethodBinding(owner, self)
        else:
            self.binding = _module_binding(owner)
            setattr(self.binding.subclass, name, _ModuleAttribute(self))


_targets: dict[tuple[str, str], Target] = {}


def find(module: str, path: str) -> Target | None:
    """Return the target for a name such as "Image.resize" in a module that has been imported.

    Return None if the module lacks it, or if somebody has put a function of their own there.
    """
    if (module, path) not in _targets:
        owner: Any = sys.modules.get(module)
        *classes, name = path.split(".")
        for each in classes:
            owner = getattr(owner, each, None)
        function: Any = (
            vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name, None)
        )
        if not _is_from(module.partition(".")[0], function):
            return None
        _targets.setdefault((module, path), Target(owner, name, function))
    return _targets[module, path]


def _is_from(package: str, function: Any) -> bool:
    """Whether a function is the package's own. One from a C extension is taken to be."""
    if type(function) in _C_CALLABLES:
        return True
    if type(function).__name__ in ("function", "cython_function_or_method"):
        module = function.__globals__.get("__name__")
    elif isinstance(function, type):  # It is a constructor, such as `torch.LongTensor`.
        module = function.__module__
    else:  # It is an object that acts as a function, such as one of torch's operators.
        module = type(function).__module__
    return callable(function) and str(module).partition(".")[0] == package


class Handled:
    """Some targets and their handlers, under which functions can be called."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._bindings = {target.binding for target in handlers}

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`. Its calls of the targets, in this context, go to their handlers.

        The other targets of an enclosing call stay handled.
        """
        holder = object()
        before = _handlers.get()
        try:
            for binding in self._bindings:
                binding.holders.add(holder)
                binding.bind()
            _handlers.set({**before, **self._handlers} if before else self._handlers)
            return function(*args)
        finally:
            try:
                _release(self._bindings, holder, before)
            except BaseException:  # A Ctrl-C has landed there, and must leave nothing rebound.
                _release(self._bindings, holder, before)
                raise


def _release(bindings: Iterable["_Binding"], holder: object, handlers: Handlers) -> None:
    _handlers.set(handlers)
    for binding in bindings:
        binding.holders.discard(holder)
        if not binding.holders:
            binding.unbind()


def unhandled(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that must reach the libraries' own code, even within a handled call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        before = _handlers.get()
        try:
            _handlers.set(_NONE)
            return function(*args, **kwargs)
        finally:
            _handlers.set(before)

    return call


class _Binding:
    """One change to a module or a class, which lasts while any call holds it."""

    def __init__(self) -> None:
        self.holders: set[object] = set()

    def bind(self) -> None:
        raise NotImplementedError

    def unbind(self) -> None:
        raise NotImplementedError


class _MethodBinding(_Binding):
    """Puts itself into a class, as the descriptor of one method."""

    def __init__(self, owner: type, target: Target) -> None:
        super().__init__()
        self._owner = owner
        self._target = target
        original = target.original

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            handler = _handlers.get().get(target)
            if handler is None:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        self._stand_in = stand_in

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None and self._target in _handlers.get():
            return types.MethodType(self._stand_in, instance)
        return self._target.original.__get__(instance, owner)

    def bind(self) -> None:
        self._exchange(self._target.original, self)

    def unbind(self) -> None:
        self._exchange(self, self._target.original)

    def _exchange(self, old: object, new: object) -> None:
        """Anything other than `old` is somebody's patch, and it stays."""
        if vars(self._owner).get(self._target.name) is old:
            setattr(self._owner, self._target.name, new)


class _ModuleBinding(_Binding):
    """Changes a module's class to one that has a descriptor for each of its targets."""

    def __init__(self, module: types.ModuleType) -> None:
        super().__init__()
        self._module = module
        base: Any = type(module)
        self._base = base
        # Without a `__getattr__` in the class, Python 3.14 may look only in the module's dict.
        on_miss = getattr(base, "__getattr__", base.__getattribute__)
        namespace = {"__slots__": (), "__getattr__": on_miss, "__reduce__": _reduce_module}
        self.subclass = type(base.__name__, (base,), namespace)

    def bind(self) -> None:
        if type(self._module) is self._base:
            self._module.__class__ = self.subclass

    def unbind(self) -> None:
        if type(self._module) is self.subclass:
            self._module.__class__ = self._base


@functools.cache
def _module_binding(module: types.ModuleType) -> _ModuleBinding:
    return _ModuleBinding(module)


def _reduce_module(module: types.ModuleType) -> tuple[Any, ...]:
    """cloudpickle and dill pickle a module by its name, but know one only by its exact class."""
    return importlib.import_module, (module.__name__,)


class _ModuleAttribute:
    """The descriptor of one function of a module. The module's dict still holds the value."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._name = target.name
        # By the id of a code object and an offset in it, this has the code object, which reserves
        # that id, and the function for the handler to call. That is None if this is not a call.
        self._sites: dict[tuple[int, int], tuple[types.CodeType, Function | None]] = {}

    def __get__(self, module: object, owner: type | None = None) -> Any:
        target = self._target
        try:
            value = module.__dict__[self._name]
        except KeyError:
            if not target.is_lazy:
                raise AttributeError(self._name) from None
            value = target.original
        handler = _handlers.get().get(target)
        if handler is None or value is not target.original:
            return value
        frame = sys._getframe(1)
        site = self._sites.get((id(frame.f_code), frame.f_lasti))
        _, original = site or self._add_site(frame)
        return value if original is None else types.MethodType(handler, original)

    def __set__(self, module: object, value: object) -> None:
        module.__dict__[self._name] = value

    def __delete__(self, module: object) -> None:
        del module.__dict__[self._name]

    def _add_site(self, frame: types.FrameType) -> tuple[types.CodeType, Function | None]:
        if len(self._sites) > _MAX_CALL_SITES:
            self._sites.clear()
        code = frame.f_code
        original = None
        if is_callee(code, frame.f_lasti, self._name):
            original = _as_called_from(frame, self._target.original)
        self._sites[id(code), frame.f_lasti] = code, original
        return code, original


def is_callee(code: types.CodeType, offset: int, name: str) -> bool:
    """Whether the instruction at `offset` loads the attribute `name`, only to call it.

    The smallest expression around the attribute must be a call that begins where the attribute
    does. Positions in the source show that alike in every release, as the opcodes would not.
    """
    instructions = list(dis.get_instructions(code))
    load = [each for each in instructions if each.offset <= offset][-1]
    attribute = _span(load)
    if attribute is None or load.opname not in ("LOAD_ATTR", "LOAD_METHOD") or load.argval != name:
        return False
    start, end = attribute
    later = [(_span(each), each.opname) for each in instructions if each.offset > offset]
    for span, _ in later:
        if span is not None and span != attribute and span[0] <= start and span[1] >= end:
            is_call = any(other == span and opname.startswith("CALL") for other, opname in later)
            return is_call and span[0] == start
    return False


def _span(instruction: dis.Instruction) -> tuple[tuple[Any, Any], tuple[Any, Any]] | None:
    """Return the line and column at which an instruction's source starts, and those of its end."""
    place = instruction.positions
    if place is None or None in place:
        return None
    return (place.lineno, place.col_offset), (place.end_lineno, place.end_col_offset)


def _as_called_from(frame: types.FrameType, function: Function) -> Function:
    """Return a function that calls `function` from this frame's file, line and module.

    A warning names the line that made the call, and filters match its module.
    """
    call = lambda *args, **kwargs: function(*args, **kwargs)  # noqa: E731 - it must be one line.
    code = call.__code__.replace(
        co_filename=frame.f_code.co_filename,
        co_name=frame.f_code.co_name,
        co_firstlineno=frame.f_lineno,
    )
    return types.FunctionType(code, frame.f_globals, closure=call.__closure__)
