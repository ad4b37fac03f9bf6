"""Running a decorated function, of any kind, inside a scope."""

import contextlib
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any

from shim.backends import default_device
from shim.errors import TargetError
from shim.scopes import on_construct, stack

# Takes the instance, or None for a plain function.
NewEntry = Callable[[Any], stack.ScopeEntry]


class _Call:
    """One call. Its scope is active only while its own code runs."""

    def __init__(self, entry: stack.ScopeEntry | None) -> None:
        self._entry = entry
        # The function may be suspended inside a `with` block of its own.
        self._innermost = entry

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.patched():
            token = stack.innermost.set(self._innermost)
            try:
                return function(*args, **kwargs)
            finally:
                self._innermost = stack.innermost.get()
                stack.innermost.reset(token)

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        if self._entry is None:
            yield
            return
        on_construct.watch.hold()
        try:
            yield
        except Exception as error:
            default_device.explain(error, since=self._entry.opened_at)
            raise
        finally:
            on_construct.watch.release()

    def close(self) -> None:
        if self._entry is not None:
            self._entry.close()

    def drive(self, generator: Any) -> Generator[Any, Any, Any]:
        """`yield from generator`, with each resumption in the scope."""
        resume, value = generator.send, None
        while True:
            try:
                item = self.run(resume, value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield item)
            except GeneratorExit:
                self.run(generator.close)
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    @types.coroutine
    def wait_for(self, awaitable: object) -> Generator[Any, Any, Any]:
        # Tasks that the coroutine starts inherit its scope, and run while it is suspended.
        with self.patched():
            return (yield from self.drive(awaitable))


def decorate(function: Callable[..., Any], new_entry: NewEntry) -> Any:
    """Wrap with a real function of the same kind: those pickle, and pass `inspect`'s checks."""
    if isinstance(function, classmethod | staticmethod):
        return type(function)(decorate(function.__func__, new_entry))
    if isinstance(function, type) or not callable(function):
        raise TargetError(
            f"to_device_dataloader decorates functions and methods, not {function!r}. Put it "
            "directly on the method that builds the loader, or use it in a `with` statement."
        )
    takes_self = _first_parameter(function) in ("self", "cls")

    def visit(args: tuple[Any, ...]) -> contextlib.closing[_Call]:
        if stack.is_disabled():
            return contextlib.closing(_Call(None))
        instance = function.__self__ if inspect.ismethod(function) else None
        if instance is None and args and (takes_self or _is_method_of(args[0], wrapper)):
            instance = args[0]
        return contextlib.closing(_Call(new_entry(instance)))

    def call(*args: Any, **kwargs: Any) -> Any:
        with visit(args) as this:
            return this.run(function, *args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with visit(args) as this:
            return (yield from this.drive(function(*args, **kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with visit(args) as this:
            return await this.wait_for(function(*args, **kwargs))

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with visit(args) as this:
            generator = function(*args, **kwargs)
            step = generator.asend(None)
            while True:
                try:
                    item = await this.wait_for(step)
                except StopAsyncIteration:
                    return
                try:
                    step = generator.asend((yield item))
                except GeneratorExit:
                    await this.wait_for(generator.aclose())
                    raise
                except BaseException as error:
                    step = generator.athrow(error)

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.isasyncgenfunction, generate_async),
        (inspect.iscoroutinefunction, call_async),
        (inspect.isgeneratorfunction, generate),
    ]
    wrapper = next((kind for is_kind, kind in kinds if is_kind(function)), call)
    return functools.wraps(function)(wrapper)


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except (TypeError, ValueError):
        return None


def _is_method_of(candidate: object, wrapper: Any) -> bool:
    return getattr(type(candidate), wrapper.__name__, None) is wrapper
