"""webdataset's shuffles, which seed themselves from the clock. webdataset >= 0.2.86, < 2."""

import copy
import random
import sys
from typing import Any

from shim.introspection import find_reachable


def _is(node: object, module: str, name: str) -> bool:
    return issubclass(type(node), getattr(sys.modules.get(f"webdataset.{module}"), name, ()))


def _function_of(stage: Any) -> str | None:
    return getattr(stage.f, "__name__", None) if _is(stage, "filters", "FilterFunction") else None


def _is_unseeded(stage: Any) -> bool:
    if _function_of(stage) == "_shuffle":
        return stage.kw.get("rng") is stage.kw.get("seed") is None and len(stage.args) < 3
    if _is(stage, "shardlists", "ResampledShards"):
        return not stage.deterministic
    return _function_of(stage) == "resampled_"


def seeded(dataset: Any, epoch: int, shared: int, own: int) -> tuple[Any, str | None]:
    """Return a copy whose stages follow the seeds, and what to do about one that cannot.

    A shuffle gets the `shared` seed, since a later stage may split its result between workers.
    """
    pipeline: Any = getattr(sys.modules.get("webdataset.pipeline"), "DataPipeline", None)
    if pipeline is None:
        return dataset, None

    def copied(node: Any, number: int) -> Any:
        if getattr(type(node), "__iter__", None) is pipeline.__iter__:
            twin, places = copy.copy(node), enumerate(node.pipeline, 100 * number + 1)
            twin.pipeline = [stage_of(node, stage, place) for place, stage in places]
        elif _is(node, "mix", "RandomMix") or _is(node, "mix", "RoundRobin"):
            twin = copy.copy(node)
            twin.datasets = [copied(d, n) for n, d in enumerate(node.datasets, 100 * number + 1)]
        else:
            return node
        return twin

    def stage_of(parent: Any, stage: Any, number: int) -> Any:
        # WebDataset draws this one from the global generator, unless it is given one.
        drawn = getattr(parent, "seed", object())
        if (
            _function_of(stage) == "_shuffle"
            and stage.kw.get("rng") is None
            and len(stage.args) < 3
        ):
            stage, seed = copy.copy(stage), stage.kw.get("seed")
            if seed is None or seed is drawn:
                stage.kw = stage.kw | {"seed": None, "rng": random.Random(shared + number)}
            elif isinstance(seed, int):
                stage.kw = stage.kw | {"seed": seed + epoch}
        elif _is(stage, "filters", "detshuffle") and isinstance(stage.epoch, int):
            stage = copy.copy(stage)
            stage.epoch += epoch
            stage.seed = shared + number if stage.seed is drawn else stage.seed
        elif _is(stage, "shardlists", "ResampledShards"):
            stage = copy.copy(stage)
            stage.epoch += epoch
            if not stage.deterministic:
                stage.deterministic, stage.seed, stage.worker_seed = True, own + number, int
        elif _is(stage, "shardlists", "SimpleShardList") and stage.seed is not None:
            stage = copy.copy(stage)
            stage.seed = stage.seed + epoch if isinstance(stage.seed, int) else shared + number
        else:
            return copied(stage, number) if hasattr(stage, "__iter__") else stage
        return stage

    dataset = copied(dataset, 0)
    for path, stage in find_reachable(_is_unseeded, dataset, "dataset"):
        if _function_of(stage) == "_shuffle":
            return dataset, f"shuffle at {path}. Use its detshuffle, or shuffle(seed=...)."
        return dataset, f"resampling at {path}. Use its ResampledShards(deterministic=True)."
    return dataset, None
