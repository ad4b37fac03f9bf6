"""multiprocessing's list of child processes. Python >= 3.11."""

from multiprocessing import process


def disown(child: process.BaseProcess) -> None:
    """After a fork, keep the new process from terminating its parent's `child` when it exits."""
    process._children.discard(child)  # type: ignore[attr-defined]
