"""The Hugging Face Trainer: a role for each of its loaders, resuming, and its logs.

Note [Meeting a Trainer]
However its scope came about, a loader that a Trainer builds is recognised on the call stack. That
one trainer then gets a few methods of its own. They stay if it was adopted, or if the scope was in
one of its `get_*_dataloader` methods. A scope around the trainer's calls removes them at its end.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from shim.backends import current
from shim.integrations import hf_evaluation
from shim.loader.dataloader import DeviceDataLoader, is_ours, runtime_of
from shim.loader.runtime import Runtime
from shim.options import LastBatch, Options, Settings, batch_factor
from shim.patches import accelerate
from shim.patches import transformers as hf
from shim.reporting.report import ScopeReport
from shim.sampling.series import ScopeEpochs
from shim.scopes import stack
from shim.scopes.scope import Scope
from shim.stats import Stats

_PAD = "pad in prediction_step"
_LOADER_METHODS = hf.TRAINING_METHODS + hf.EVALUATION_METHODS


class TrainerLoaders:
    """`trainer.shim`: what the trainer's loaders have done."""

    def __init__(self, record: ScopeReport) -> None:
        self._record = record

    @property
    def loaders(self) -> list[DeviceDataLoader[Any]]:
        return self._record.loaders

    def report(self) -> str:
        return str(self._record)


class _Link:
    """What is kept for one trainer."""

    def __init__(self) -> None:
        self.record = ScopeReport()
        self.patches = hf.InstancePatches()
        self.adopted = Settings(Options())
        self.is_temporary: bool | None = None  # None while the trainer has no method of ours.
        self.undo_resuming: Callable[[], None] | None = None
        self.training: Stats | None = None
        self.logged_at = self.logged_wait = 0.0


def _link(trainer: Any) -> _Link:
    link: _Link | None = vars(trainer).get("_shim_link")
    if link is None:
        link = vars(trainer)["_shim_link"] = _Link()
        vars(trainer).setdefault("shim", TrainerLoaders(link.record))
    return link


def adopt(trainer: Any, settings: Settings) -> None:
    hf.check_version()
    link = _link(trainer)
    link.adopted = link.adopted.merged_with(settings)
    _attach(trainer, link)
    link.is_temporary = False
    for function in (get_train_dataloader, get_eval_dataloader, get_test_dataloader):
        link.patches.add(trainer, function.__name__, function)
    hf.forget_loaders(trainer)


def _attach(trainer: Any, link: _Link) -> None:
    current.offer_to(trainer)
    for function in (get_resumed_dataloader, evaluation_loop, log):
        link.patches.add(trainer, function.__name__, function)
    if not hasattr(type(trainer), "get_resumed_dataloader") and link.undo_resuming is None:
        link.undo_resuming = hf.around_resuming(
            trainer, functools.partial(Scope, Settings(Options()))
        )


def _detach(trainer: Any, entry: stack.ScopeEntry) -> None:
    link = _link(trainer)
    if not link.is_temporary or entry.method in _LOADER_METHODS or hf.building():
        link.is_temporary = False
        return
    link.patches.undo(trainer)
    if link.undo_resuming is not None:
        link.undo_resuming()
    link.undo_resuming, link.is_temporary = None, None


def _on_loader(request: stack.TakeoverRequest) -> None:
    """See Note [Meeting a Trainer]."""
    if (found := hf.building()) is None:
        return
    hf.check_version()
    trainer, method = found
    link = _link(trainer)
    if link.is_temporary is None:
        link.is_temporary = True
        _attach(trainer, link)
        request.entries[-1].cleanups.append(functools.partial(_detach, trainer))

    is_training = method in hf.TRAINING_METHODS
    settings, pads = _for_role(request, is_training)
    request.settings = settings
    request.name = "training loader" if is_training else "evaluation loader"
    request.records.append(link.record)
    # The Trainer says which training epoch it is. Every evaluation should see the same rows.
    request.scope_epochs = ScopeEpochs()

    def then(runtime: Runtime) -> None:
        if pads:
            runtime.tags.add(_PAD)
        if is_training and link.training is not runtime.stats:
            link.training, link.logged_wait = runtime.stats, 0.0
            link.logged_at = time.perf_counter()

    request.then = then


def _for_role(request: stack.TakeoverRequest, is_training: bool) -> tuple[Settings, bool]:
    """Return the loader's settings, and whether evaluation batches are to be padded."""
    options, role = request.settings
    policy = options.last_batch
    # A policy that was written for this very loader is the user's own choice.
    methods = hf.TRAINING_METHODS if is_training else hf.EVALUATION_METHODS
    is_aimed = any(
        entry.own.options.last_batch is not None
        and (entry.method in methods or (not is_training and entry.own.for_training is False))
        for entry in request.entries
    )
    if is_training:
        # The Trainer would pass the mask to the model, and train on the filler.
        policy = None if policy is LastBatch.PAD and not is_aimed else policy
        return Settings(options.replace(last_batch=policy), role), False
    pads = policy is LastBatch.PAD
    if pads or (policy is LastBatch.DROP and not is_aimed):
        policy = None
    return Settings(options.replace(last_batch=policy), False), pads


stack.integrations.append(_on_loader)


def _in_scope(trainer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    link = _link(trainer)
    with Scope(link.adopted):
        return link.patches.original(trainer, name)(*args, **kwargs)


def get_train_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_scope(self, "get_train_dataloader", *args, **kwargs)


def get_eval_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_scope(self, "get_eval_dataloader", *args, **kwargs)


def get_test_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_scope(self, "get_test_dataloader", *args, **kwargs)


def get_resumed_dataloader(self: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(accelerate.base_of(dataloader)):
        original = _link(self).patches.original(self, "get_resumed_dataloader")
        return original(dataloader, *args, **kwargs)
    return _in_scope(self, "get_resumed_dataloader", dataloader, *args, **kwargs)


def evaluation_loop(self: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    link, base = _link(self), accelerate.base_of(dataloader)
    loop = functools.partial(
        link.patches.original(self, "evaluation_loop"), dataloader, *args, **kwargs
    )
    if not is_ours(base):
        return loop()
    runtime, started = runtime_of(base), time.perf_counter()
    if runtime.options.seed is not None and hf.keeps_loader(self, dataloader):
        DeviceDataLoader.set_epoch(base, 0)  # As a new loader would.
    try:
        if _PAD not in runtime.tags and batch_factor(runtime.options) == 1:
            return loop()
        size = self.args.eval_batch_size * batch_factor(runtime.options)
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        return hf_evaluation.run(self, loop, size if _PAD in runtime.tags else 0, prefix)
    finally:
        link.logged_at += time.perf_counter() - started  # This was not training time.
        if not hf.keeps_loader(self, dataloader):
            runtime.close()
            accelerate.forget(self.accelerator, dataloader)


def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    link = _link(self)
    stats, now = link.training, time.perf_counter()
    if stats is not None and "loss" in logs:
        elapsed = now - link.logged_at
        logs["data_wait_share"] = round(
            min((stats.wait_seconds - link.logged_wait) / elapsed, 1), 4
        )
        link.logged_at, link.logged_wait = now, stats.wait_seconds
    elif stats is not None and logs.get("train_runtime"):
        logs["data_wait_share"] = round(min(stats.wait_seconds / logs["train_runtime"], 1), 4)
    return link.patches.original(self, "log")(logs, *args, **kwargs)
