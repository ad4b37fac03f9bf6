"""Hugging Face datasets. datasets >= 2.8."""

import sys


def is_split_by_node(dataset: object) -> bool:
    """Whether this stream has been through `split_dataset_by_node`."""
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return isinstance(dataset, stream) and getattr(dataset, "_distributed", None) is not None
