"""Running code with the replacements forced on, and with no audit to hide a wrong result."""

import collections
import warnings

import numpy as np
import torch
from PIL import Image

from shim.calls import replacer, trials
from shim.calls.base import Call
from shim.patches import rebinding
from tests.support import rng_state, seed_all


def described(value):
    """All that a caller could tell two results apart by."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor).resolve_neg().resolve_conj()
        bits = plain.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        layout = value.dtype, value.shape, value.stride(), value.requires_grad
        return type(value), layout, hash(bits.numpy().tobytes())
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, hash(value.tobytes())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, hash(value.tobytes())
    if hasattr(value, "items"):
        return type(value), [(key, described(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def outcome(function):
    """Its result or its error, and the generators' states afterwards."""
    seed_all(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = described(function())
        except Exception as error:
            result = type(error), str(error)
    return result, hash(repr(rng_state()))


class Unaudited(trials.Tally):
    """It uses the replacement every time, and counts the results that came from it."""

    def __init__(self, made, name, plan=None):
        super().__init__(self._counting)
        self.trials = collections.defaultdict(lambda: trials.Trial(uses_left=10**9))
        self._made = made
        self._name = name
        self._real_plan = plan

    def _counting(self, *args, **kwargs):
        plan = self._real_plan(*args, **kwargs)
        return plan and (plan[0], lambda: self._counted(plan[1]))

    def _counted(self, make):
        result = make()
        self._made[self._name] += 1
        return result

    def run(self, kind, ours, theirs, drawn_from=()):
        return self._counted(ours)


def replaced(function):
    """Return its outcome under every replacement, and how often each of them gave a result."""
    made = collections.Counter()
    handlers = {}
    for call in replacer.known_calls():
        if target := rebinding.find(call.module, call.path):
            if isinstance(call, Call):
                handlers[target] = Unaudited(made, call.path, call.plan).handle
            else:
                handlers[target] = call.handler_for(Unaudited(made, "Compose"))
    return outcome(lambda: rebinding.Handled(handlers).call(function)), made


def same(function):
    """Require the libraries' own outcome. Return how often each replacement gave a result."""
    ours, made = replaced(function)
    theirs = outcome(function)
    assert ours == theirs, f"{ours!s:.500} is not {theirs!s:.500}"
    return made
