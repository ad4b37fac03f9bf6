"""The Hugging Face Trainer: a role for each of its loaders, resuming, and its logs.

Note [Meeting a Trainer]
A trainer that has not been adopted is first noticed on the call stack, as it builds a loader. That
one trainer then gets a few methods of its own. They stay if it was adopted, or if the scope was in
one of its `get_*_dataloader` methods. A scope around the trainer's calls removes them at its end.

Such a method may also build a helper loader, say to count the labels. Which one is its result is
not known until it returns, so all get the role's policy, and only the result its name.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shim.backends import current
from shim.fetch.loader_cache import LoaderCache
from shim.integrations import hf_checkpoints, hf_evaluation
from shim.loader import framework
from shim.loader.dataloader import DeviceDataLoader, is_ours, runtime_of
from shim.loader.runtime import Runtime
from shim.options import LastBatch, Options, OptionsWithRole, batch_factor, cache_size
from shim.patches import accelerate
from shim.patches import transformers as hf
from shim.reporting.report import LoaderReport, ScopeReport
from shim.sampling.series import ScopeEpochs
from shim.scopes import stack
from shim.scopes.on_construct import ScopedFramework, TakeoverRequest
from shim.scopes.scope import Scope
from shim.stats import Stats

_KEPT_CACHES = 4
_PAD = "pad in prediction_step"
_LOADER_METHODS = hf.TRAINING_METHODS + hf.EVALUATION_METHODS
# The key says whether the loader is for training.
_NAMES = {True: "training loader", False: "evaluation loader"}
# The trainer that is building a loader, and the method that it was asked for.
_building: ContextVar[tuple[hf.Trainer, str] | None] = ContextVar("shim.trainer", default=None)


class TrainerLoaders:
    """`trainer.shim`: what the trainer's loaders have done."""

    def __init__(self, report: ScopeReport) -> None:
        self._report = report

    @property
    def loaders(self) -> list[DeviceDataLoader[Any]]:
        return self._report.loaders

    def report(self) -> str:
        return self._report.text()


class _TrainerState:
    """What is kept for one trainer."""

    def __init__(self) -> None:
        self.report = ScopeReport()
        self.patches = hf.InstancePatches()
        self.adopted: OptionsWithRole | None = None
        # For each role, this has the loaders that its latest call built, and their classes' names.
        self.built: dict[bool, list[tuple[LoaderReport, str]]] = {True: [], False: []}
        self.is_temporary: bool | None = None  # None while the trainer has no method of ours.
        self.undo_resuming: Callable[[], None] | None = None
        self.training: Stats | None = None
        self.training_loader: Callable[[], object] = lambda: None  # It is a weak reference.
        self.checkpoint: str | None = None  # The folder that `train` is resuming from.
        # The keys are the ids of evaluation datasets, and the oldest comes first.
        self.caches: dict[int, LoaderCache] = {}
        self.logged_at = 0.0
        self.logged_wait = 0.0

    def give_role(self, is_training: bool, stats: Stats) -> None:
        """The loader that has these `stats` is the method's result."""
        if any(report.stats is stats for report, _ in self.built[is_training]):
            for report, name in self.built[is_training]:
                report.name = _NAMES[is_training] if report.stats is stats else name
            if is_training and self.training is not stats:
                self.training = stats
                self.logged_wait = 0.0

    def note_result(self, is_training: bool, loader: object) -> None:
        if is_ours(base := accelerate.base_of(loader)):
            self.give_role(is_training, runtime_of(base).stats)
            if is_training:
                self.training_loader = weakref.ref(loader)


def _state_of(trainer: object) -> _TrainerState:
    state: _TrainerState | None = vars(trainer).get("_shim_link")
    if state is None:
        state = _TrainerState()
        vars(trainer)["_shim_link"] = state
        vars(trainer).setdefault("shim", TrainerLoaders(state.report))
    return state


def adopt(trainer: hf.Trainer, settings: OptionsWithRole) -> None:
    hf.check_version()
    state = _state_of(trainer)
    state.adopted = state.adopted.merged_with(settings) if state.adopted else settings
    _attach(trainer, state)
    state.is_temporary = False
    hf.forget_loaders(trainer)


def _attach(trainer: hf.Trainer, state: _TrainerState) -> None:
    current.offer_to(trainer)
    loaders = get_train_dataloader, get_eval_dataloader, get_test_dataloader, get_resumed_dataloader
    for function in (*loaders, evaluation_loop, log):
        state.patches.add(trainer, function.__name__, function)
    state.patches.add(trainer, hf.ON_SAVING, _on_saving)
    state.patches.add(trainer, hf.ON_LOADING, _on_loading)
    state.patches.add(trainer, hf.ON_RESUMING, _on_resuming)
    state.patches.add(trainer, hf.ON_COUNTING, _on_counting)
    if not hasattr(type(trainer), "get_resumed_dataloader") and state.undo_resuming is None:
        state.undo_resuming = hf.around_resuming(
            trainer, functools.partial(Scope, OptionsWithRole(Options()))
        )


def _detach(trainer: hf.Trainer, entry: stack.ScopeEntry) -> None:
    state = _state_of(trainer)
    if (
        not state.is_temporary
        or entry.method in _LOADER_METHODS
        or _building.get()
        or hf.building()
    ):
        state.is_temporary = False
        return
    state.patches.undo(trainer)
    if state.undo_resuming is not None:
        state.undo_resuming()
    state.undo_resuming = None
    state.is_temporary = None


def _for_role(request: TakeoverRequest, is_training: bool) -> tuple[OptionsWithRole, bool]:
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
        return OptionsWithRole(options.replace(last_batch=policy), role), False
    pads = policy is LastBatch.PAD
    if pads or (policy is LastBatch.DROP and not is_aimed):
        policy = None
    return OptionsWithRole(options.replace(last_batch=policy), False), pads


class HuggingFaceTrainer(ScopedFramework):
    seeding_packages = ("transformers",)

    def is_evaluating(self) -> bool:
        return hf.is_evaluating()

    def on_construct(self, request: TakeoverRequest) -> None:
        """See Note [Meeting a Trainer]."""
        if (found := _building.get() or hf.building()) is None:
            return
        hf.check_version()
        trainer, method = found
        state = _state_of(trainer)
        if state.is_temporary is None:
            state.is_temporary = True
            _attach(trainer, state)
            request.entries[-1].cleanups.append(functools.partial(_detach, trainer))

        is_training = method in hf.TRAINING_METHODS
        settings, pads = _for_role(request, is_training)
        request.settings = settings
        own_name = request.name
        request.name = _NAMES[is_training]
        request.reports.append(state.report)
        # The Trainer says which training epoch it is. Every evaluation should see the same rows.
        request.scope_epochs = ScopeEpochs()

        def then(runtime: Runtime, report: LoaderReport) -> None:
            if pads:
                runtime.tags.add(_PAD)
            if is_training and state.training is not runtime.stats:
                state.logged_at = time.perf_counter()
            state.built[is_training].append((report, own_name))
            state.give_role(
                is_training, runtime.stats
            )  # Until the result is known, the latest has it.

        request.then.append(then)


framework.register(HuggingFaceTrainer())


def _build(
    trainer: hf.Trainer, name: str, scope: OptionsWithRole | None, *args: Any, **kwargs: Any
) -> Any:
    """Call a `get_*_dataloader` method. Where one calls another, the outermost sets the role."""
    state = _state_of(trainer)
    outer = _building.get()
    is_training = name in hf.TRAINING_METHODS
    is_outermost = outer is None or outer[0] is not trainer
    if is_outermost and name != "get_resumed_dataloader":
        state.built[is_training].clear()
    token = _building.set((trainer, name) if is_outermost else outer)
    try:
        with Scope(scope) if scope else contextlib.nullcontext():
            loader = state.patches.original(trainer, name)(*args, **kwargs)
    finally:
        _building.reset(token)
    if is_outermost:
        state.note_result(is_training, loader)
    return loader


def get_train_dataloader(self: hf.Trainer, *args: Any, **kwargs: Any) -> Any:
    return _build(self, "get_train_dataloader", _state_of(self).adopted, *args, **kwargs)


def get_eval_dataloader(self: hf.Trainer, *args: Any, **kwargs: Any) -> Any:
    return _build(self, "get_eval_dataloader", _state_of(self).adopted, *args, **kwargs)


def get_test_dataloader(self: hf.Trainer, *args: Any, **kwargs: Any) -> Any:
    return _build(self, "get_test_dataloader", _state_of(self).adopted, *args, **kwargs)


def get_resumed_dataloader(self: hf.Trainer, dataloader: object, *args: Any, **kwargs: Any) -> Any:
    if _resume_stream(self, dataloader):
        return dataloader
    scope = OptionsWithRole(Options()) if is_ours(accelerate.base_of(dataloader)) else None
    return _build(self, "get_resumed_dataloader", scope, dataloader, *args, **kwargs)


def _resume_stream(trainer: hf.Trainer, loader: object) -> bool:
    """Load a stream's state, once for each resume. Return whether the loader is at its place."""
    state = _state_of(trainer)
    folder = state.checkpoint
    state.checkpoint = None
    return folder is not None and hf_checkpoints.resume(trainer, folder, loader)


def _on_counting(self: hf.Trainer, *args: Any, **kwargs: Any) -> Any:
    state = _state_of(self)
    original = state.patches.original(self, hf.ON_COUNTING)
    counts = original(*args, **kwargs)
    folder = hf.checkpoint_among(original, args, kwargs)
    if folder is None or self.args.ignore_data_skip:
        return counts
    return hf_checkpoints.true_counts(self, folder, state.training_loader()) or counts


def _on_resuming(self: hf.Trainer, checkpoint: str | None) -> None:
    if not self.args.ignore_data_skip:
        _resume_stream(self, self.callback_handler.train_dataloader)
    _state_of(self).patches.original(self, hf.ON_RESUMING)(checkpoint)


def _on_saving(self: hf.Trainer, output_dir: str) -> None:
    _state_of(self).patches.original(self, hf.ON_SAVING)(output_dir)
    hf_checkpoints.save(self, output_dir)


def _on_loading(self: hf.Trainer, checkpoint: str | None) -> None:
    state = _state_of(self)
    state.checkpoint = checkpoint
    state.patches.original(self, hf.ON_LOADING)(checkpoint)


def evaluation_loop(self: hf.Trainer, dataloader: object, *args: Any, **kwargs: Any) -> Any:
    state = _state_of(self)
    base = accelerate.base_of(dataloader)
    loop = functools.partial(
        state.patches.original(self, "evaluation_loop"), dataloader, *args, **kwargs
    )
    if not is_ours(base):
        return loop()
    state.note_result(False, base)
    runtime = runtime_of(base)
    started = time.perf_counter()
    if runtime.options.seed is not None and hf.keeps_loader(self, dataloader):
        DeviceDataLoader.set_epoch(base, 0)  # As a new loader would.
    # Each evaluation builds a new loader, which can go on with the last one's cache.
    caches = state.caches
    key = id(base.dataset)
    if cache_size(runtime.options) and key in caches:
        runtime.inherited_cache = caches.pop(key)
    try:
        if _PAD not in runtime.tags and batch_factor(runtime.options) == 1:
            return loop()
        size = self.args.eval_batch_size * batch_factor(runtime.options)
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        return hf_evaluation.run(self, loop, size if _PAD in runtime.tags else 0, prefix)
    finally:
        state.logged_at += time.perf_counter() - started  # This was not training time.
        if not hf.keeps_loader(self, dataloader):
            if (cache := runtime.cache) is not None:
                caches[key] = cache
                while len(caches) > _KEPT_CACHES:
                    del caches[next(iter(caches))]
            runtime.close()
            accelerate.forget(self.accelerator, dataloader)


def log(self: hf.Trainer, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    state = _state_of(self)
    state.note_result(True, self.callback_handler.train_dataloader)
    stats = state.training
    now = time.perf_counter()
    if stats is not None and "loss" in logs:
        elapsed = now - state.logged_at
        logs["data_wait_share"] = round(
            min((stats.wait_seconds - state.logged_wait) / elapsed, 1), 4
        )
        state.logged_at = now
        state.logged_wait = stats.wait_seconds
    elif stats is not None and logs.get("train_runtime"):
        logs["data_wait_share"] = round(min(stats.wait_seconds / logs["train_runtime"], 1), 4)
    return state.patches.original(self, "log")(logs, *args, **kwargs)
