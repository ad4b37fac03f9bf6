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

# This makes the scope's entry for one call. It takes the method's instance, or None for a plain
# function.
NewEntry = Callable[[Any], stack.ScopeEntry]


class _Call:
    """One call of a decorated function. Its scope is active only while its own code runs.

    `entry` is None if the library is disabled.
    """

    def __init__(self, entry: stack.ScopeEntry | None) -> None:
        self._entry = entry
        # The function may be suspended inside a `with` block of its own, so its innermost scope is
        # kept from one resumption to the next.
        self._innermost = entry

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` inside this call's scope, and then restore the caller's."""
        with self.patched():
            token = stack.innermost.set(self._innermost)
            try:
                return function(*args, **kwargs)
            finally:
                self._innermost = stack.innermost.get()
                stack.innermost.reset(token)

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Watch for new loaders in the block, and annotate errors about the default device."""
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
        """Do what `yield from generator` does, but run each resumption inside the scope."""
        resume = generator.send
        value = None
        while True:
            try:
                item = self.run(resume, value)
            except StopIteration as stop:
                return stop.value
            try:
                value = yield item
                resume = generator.send
            except GeneratorExit:
                self.run(generator.close)
                raise
            except BaseException as error:
                value = error
                resume = generator.throw

    @types.coroutine
    def wait_for(self, awaitable: object) -> Generator[Any, Any, Any]:
        """Await `awaitable`, and run each of its resumptions inside the scope."""
        # The patch stays in place while the coroutine is suspended, because the tasks that it has
        # started inherit its scope and run meanwhile.
        with self.patched():
            return (yield from self.drive(awaitable))


def decorate(function: Callable[..., Any], new_entry: NewEntry) -> Any:
    """Return a wrapper that runs `function` inside a scope, which `new_entry` opens for each call.

    The wrapper is a real function of the same kind, such as a generator function, because real
    functions can be pickled and pass `inspect`'s checks.
    """
    if isinstance(function, classmethod | staticmethod):
        return type(function)(decorate(function.__func__, new_entry))
    if isinstance(function, type) or not callable(function):
        raise TargetError(
            f"to_device_dataloader decorates functions and methods, not {function!r}. Put it "
            "directly on the method that builds the loader, or use it in a `with` statement."
        )
    takes_self = _first_parameter(function) in ("self", "cls")

    def open_call(args: tuple[Any, ...]) -> contextlib.closing[_Call]:
        if stack.is_disabled():
            return contextlib.closing(_Call(None))
        instance = function.__self__ if inspect.ismethod(function) else None
        if instance is None and args and (takes_self or _is_method_of(args[0], wrapper)):
            instance = args[0]
        return contextlib.closing(_Call(new_entry(instance)))

    def call(*args: Any, **kwargs: Any) -> Any:
        with open_call(args) as scoped:
            return scoped.run(function, *args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with open_call(args) as scoped:
            return (yield from scoped.drive(function(*args, **kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with open_call(args) as scoped:
            return await scoped.wait_for(function(*args, **kwargs))

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with open_call(args) as scoped:
            generator = function(*args, **kwargs)
            step = generator.asend(None)
            while True:
                try:
                    item = await scoped.wait_for(step)
                except StopAsyncIteration:
                    return
                try:
                    sent = yield item
                    step = generator.asend(sent)
                except GeneratorExit:
                    await scoped.wait_for(generator.aclose())
                    raise
                except BaseException as error:
                    step = generator.athrow(error)

    wrapper: Callable[..., Any]
    if inspect.isasyncgenfunction(function):
        wrapper = generate_async
    elif inspect.iscoroutinefunction(function):
        wrapper = call_async
    elif inspect.isgeneratorfunction(function):
        wrapper = generate
    else:
        wrapper = call
    return functools.wraps(function)(wrapper)


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except (TypeError, ValueError):
        return None


def _is_method_of(candidate: object, wrapper: Callable[..., Any]) -> bool:
    """Whether `wrapper` is a method of the class of `candidate`."""
    return getattr(type(candidate), wrapper.__name__, None) is wrapper
