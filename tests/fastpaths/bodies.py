"""Datasets whose `__getitem__` is given as text, and comparing their epochs with torch's."""

import itertools
import random
import textwrap
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tests.support import make, rng_state, seed_all


def dataset_of(body, length=12, **attributes):
    """Its module has the globals `LOG`, a list, and `SCALE`. Line 1 of body.py is the `def`."""
    source = "def __getitem__(self, i):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")
    names = {"np": np, "torch": torch, "random": random, "LOG": [], "SCALE": 3}
    exec(compile(source, "body.py", "exec"), names)
    methods = {"__getitem__": names["__getitem__"], "__len__": lambda self: length}
    dataset = type("Mine", (Dataset,), methods)()
    vars(dataset).update(attributes, module=names)
    return dataset


def described(value):
    """All that a caller could tell two batches apart by."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().contiguous().flatten().clone().view(torch.uint8).tolist()
        return value.dtype, value.shape, value.stride(), value.requires_grad, bits
    if hasattr(value, "items"):
        return type(value), [(key, described(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def outcome(loader, epochs=1):
    """Each batch or error, and the state of the generators after them."""
    seen = []
    seed_all(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(epochs):
            batches = iter(loader)
            for _ in itertools.repeat(None, len(loader)):
                try:
                    seen.append(described(next(batches)))
                except Exception as error:
                    seen.append((type(error), str(error)))
    return seen, rng_state()


def path_if_same(build, *args, **arguments):
    """`build` gives a new dataset, or one and its collate_fn. Return the loader's path."""

    def loader(cls):
        built = build()
        dataset, collate_fn = built if type(built) is tuple else (built, None)
        return cls(dataset, *args, collate_fn=collate_fn, **arguments)

    ours = loader(make)
    assert outcome(ours, 2) == outcome(loader(DataLoader), 2)
    # An audit is a last defence. A rule must not need it.
    assert "an audit found" not in ours.stats.path
    return ours.stats.path
