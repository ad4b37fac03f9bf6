"""Hugging Face datasets. datasets >= 2.8."""

import sys


def _is_stream(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def is_split_by_node(dataset: object) -> bool:
    """Whether this stream has been through `split_dataset_by_node`."""
    return _is_stream(dataset) and getattr(dataset, "_distributed", None) is not None


def forget_loaded_state(dataset: object) -> None:
    """Left alone, a stream starts every later pass from the state that was loaded into it."""
    if _is_stream(dataset):
        vars(dataset)["_starting_state_dict"] = None
