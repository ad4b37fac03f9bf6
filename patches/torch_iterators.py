"""torch's private iterator classes, which other libraries test for and call. torch >= 2.4."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, TypeVar

from torch.utils.data import DataLoader, dataloader

from shim.patches import torchdata

T_co = TypeVar("T_co", covariant=True)


class LoaderIterator(dataloader._BaseDataLoaderIter):
    """None of torch's code runs in it. Lightning leaves out of a pickle only what has this type."""

    def __iter__(self) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Pickle the loader.")


class Handle(LoaderIterator, dataloader._MultiProcessingDataLoaderIter):
    """What `_get_iterator` returns, and what a persistent loader keeps in `_iterator`.

    Lightning ends workers through it. `DataLoader.__iter__`, called by name, starts it again.
    """

    def __init__(self, loader: "OwnsItsIterators[Any]", current: Iterator[Any]) -> None:
        self._loader = weakref.ref(loader)
        self._current = current

    def __next__(self) -> Any:
        return self._current.__next__()

    def __len__(self) -> int:
        return len(self._current)  # type: ignore[arg-type]

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._current = iter(())
        self._current = loader.__shim_iter__()

    def _shutdown_workers(self) -> None:
        self._current = iter(())
        if (loader := self._loader()) is not None:
            loader.__shim_end_workers__()

    def __del__(self) -> None:
        """Workers end with the iterator or the loader that has them."""


class OwnsItsIterators(DataLoader[T_co]):
    """Keeps a subclass that calls `_get_iterator`, as ultralytics's does, off torch's engine."""

    __shim_iter__: Callable[[], Iterator[Any]]
    __shim_end_workers__: Callable[[], None]

    def _get_iterator(self) -> Any:
        return Handle(self, self.__shim_iter__())


def makes_its_own_iterator(loader: DataLoader[Any]) -> bool:
    classes = DataLoader, OwnsItsIterators, torchdata.loader_class() or DataLoader
    known = [cls._get_iterator for cls in classes]
    return type(loader)._get_iterator not in known


def kept_by(loader: DataLoader[Any]) -> dict[str, Iterator[Any]]:
    """Return our iterators that are in the loader's attributes, other than torch's own."""
    kept = {}
    for name, value in vars(loader).items():
        iterator = value._current if type(value) is Handle else value
        if name != "_iterator" and issubclass(type(iterator), LoaderIterator):
            kept[name] = iterator
    return kept


def offer_handle(loader: Any) -> None:
    if loader._iterator is None:
        vars(loader)["_iterator"] = Handle(loader, iter(()))


WITHOUT_HANDLE = {"_iterator": None}  # For a copy's attributes.
