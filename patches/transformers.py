"""The Hugging Face Trainer. transformers >= 4.51, < 6."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeGuard

from shim.patches import call_stack, versions

TRAINING_METHODS = ("get_train_dataloader", "get_resumed_dataloader")
EVALUATION_METHODS = ("get_eval_dataloader", "get_test_dataloader")
# Each rank calls these with a checkpoint's folder. The second comes before the first epoch.
ON_SAVING = "_save_rng_state"
ON_LOADING = "_load_optimizer_and_scheduler"
# A resume calls this before its first batch, also where it has none to skip.
ON_RESUMING = "_load_rng_state"
# This returns the epochs, and the batches of the last one, that a resumed run has had.
ON_COUNTING = "_init_training_state"
_MISSING = object()


class Trainer(Protocol):
    """What we use of one."""

    args: Any
    state: Any
    model: Any
    accelerator: Any
    callback_handler: Any
    label_names: list[str]
    gather_function: Callable[..., Any]
    prediction_step: Callable[..., Any]


def check_version() -> None:
    versions.require("transformers", (4, 51), 6)


def is_trainer(obj: object) -> TypeGuard[Trainer]:
    return isinstance(obj, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def is_evaluating() -> bool:
    return any(call_stack.calls_to(("evaluation_loop", "prediction_loop"), "transformers"))


def building() -> tuple[Trainer, str] | None:
    """Return the Trainer that is building a loader now, and the method that it was asked for.

    That method may get its result from another, as `get_test_dataloader` from the training one.
    """
    found = None
    if "transformers.trainer" in sys.modules:
        for frame in call_stack.calls_to(TRAINING_METHODS + EVALUATION_METHODS):
            trainer = call_stack.first_argument(frame)
            if is_trainer(trainer) and (found is None or trainer is found[0]):
                found = trainer, frame.f_code.co_name
    return found


class InstancePatches:
    """Methods that are replaced on one object alone, and can be put back."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {}

    def add(self, target: object, name: str, function: Callable[..., Any]) -> None:
        if name not in self._before and hasattr(target, name):
            self._before[name] = vars(target).get(name, _MISSING)
            vars(target)[name] = types.MethodType(function, target)

    def original(self, target: object, name: str) -> Callable[..., Any]:
        before = self._before.get(name, _MISSING)
        return (
            types.MethodType(getattr(type(target), name), target) if before is _MISSING else before
        )

    def undo(self, target: object) -> None:
        while self._before:
            name, before = self._before.popitem()
            if before is _MISSING:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = before


def resumes_by_skipping(trainer: Trainer) -> bool:
    """Return False if a subclass has its own way, or if this release has no method for that."""
    base = sys.modules["transformers.trainer"].Trainer
    method = getattr(base, "get_resumed_dataloader", None)
    return method is not None and getattr(type(trainer), "get_resumed_dataloader", None) is method


def checkpoint_among(method: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """Return the folder that a call of `ON_COUNTING` resumes from."""
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    folder: str | None = given.get("resume_from_checkpoint")
    return folder


def keeps_loader(trainer: Trainer, loader: object) -> bool:
    """Whether the Trainer will use this evaluation loader again, for its persistent workers."""
    return any(kept is loader for kept in getattr(trainer, "_eval_dataloaders", {}).values())


def forget_loaders(trainer: Trainer) -> None:
    """Have the Trainer build its evaluation loaders anew."""
    getattr(trainer, "_eval_dataloaders", {}).clear()


def shifts_labels(trainer: Trainer) -> bool:
    """Whether the loss leaves out each row's first label, as a causal language model's does."""
    # The Trainer's own answer misses models, GPT-2 among them, that name no loss type.
    if getattr(trainer, "_loss_shifts_labels", False):
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model = trainer.accelerator.unwrap_model(trainer.model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return not is_seq2seq and any(cls.__name__ in causal for cls in type(model).__mro__)


@contextlib.contextmanager
def exact_evaluation(
    trainer: Trainer, step: Callable[..., Any], count: Callable[[Any], Any]
) -> Iterator[None]:
    """Evaluate with `step`, and make each rank's loss a mean over what `count` finds."""
    patches = InstancePatches()
    averaged = trainer.args.average_tokens_across_devices

    def count_items(_: Any, batches: Any, device: Any) -> Any:
        theirs = patches.original(trainer, "_get_num_items_in_batch")(batches, device)
        return theirs if theirs is None or trainer.args.n_gpu > 1 else count(batches[0]).to(device)

    patches.add(trainer, "prediction_step", lambda _, *args, **kwargs: step(*args, **kwargs))
    patches.add(trainer, "_get_num_items_in_batch", count_items)
    trainer.args.average_tokens_across_devices = False
    # Seq2SeqTrainer chooses a gather that leaves in the rows which accelerate has repeated.
    if trainer.gather_function == trainer.accelerator.gather:
        trainer.gather_function = trainer.accelerator.gather_for_metrics
    try:
        yield
    finally:
        trainer.args.average_tokens_across_devices = averaged
        patches.undo(trainer)


class _Callback:
    """Does what a TrainerCallback does for the events that it lacks: nothing."""

    def __init__(self, **events: Callable[..., None]) -> None:
        vars(self).update(events)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


def around_resuming(trainer: Trainer, scope: Callable[[], Any]) -> Callable[[], None]:
    """Before transformers 5, have `scope()` open while `train` rebuilds its loader to resume.

    No method covers that moment, but two events enclose it. Return a function that undoes this.
    """
    opened = contextlib.ExitStack()

    def enter(args: Any, state: Any, control: Any, **rest: Any) -> None:
        if state.global_step > 0:
            opened.enter_context(scope())

    def leave(*args: Any, **rest: Any) -> None:
        opened.close()

    callback = _Callback(on_train_begin=enter, on_step_begin=leave, on_train_end=leave)
    handler = trainer.callback_handler
    handler.callbacks = [*handler.callbacks, callback]

    def undo() -> None:
        leave()
        handler.callbacks = [each for each in handler.callbacks if each is not callback]

    return undo
