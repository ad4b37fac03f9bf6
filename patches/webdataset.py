"""webdataset's shuffles, which seed themselves from the clock. webdataset >= 0.2.86, < 2."""

import copy
import random
import sys
from typing import Any

from torch.utils.data import ChainDataset

from shim.introspection import find_reachable
from shim.patches import call_stack


def _is(node: object, module: str, name: str) -> bool:
    return issubclass(type(node), getattr(sys.modules.get(f"webdataset.{module}"), name, ()))


def _function_of(stage: Any) -> str | None:
    return getattr(stage.f, "__name__", None) if _is(stage, "filters", "FilterFunction") else None


def _is_random(stage: Any) -> bool:
    """A generator that a shuffle is given gets the seed as any other that a dataset holds."""
    if _function_of(stage) == "_shuffle":  # `shardshuffle=False` leaves one with no buffer.
        return stage.kw.get("rng") is None and len(stage.args) < 3 and stage.args[:1] != (False,)
    is_sampled = _function_of(stage) == "resampled_" or _is(stage, "shardlists", "ResampledShards")
    return is_sampled or _is(stage, "filters", "detshuffle")


def _is_a_mix(node: object) -> bool:
    is_theirs = _is(node, "mix", "RandomMix") or _is(node, "mix", "RoundRobin")
    return is_theirs or type(node) is ChainDataset


def is_shuffled_after(loader: object) -> bool:
    """Whether a pipeline, such as a WebLoader, is starting it and will shuffle by the clock."""
    for frame in call_stack.calls_to(("invoke",), "webdataset.pipeline"):
        first, *later = getattr(call_stack.first_argument(frame), "pipeline", None) or [None]
        if first is loader:
            shuffles = [stage for stage in later if _function_of(stage) == "_shuffle"]
            return any(_is_random(stage) and stage.kw.get("seed") is None for stage in shuffles)
    return False


def seeded(dataset: Any, epoch: int, shared: int, own: int) -> tuple[Any, str | None]:
    """Return a copy whose stages follow the seeds, and what to do about one that cannot.

    A shuffle gets the `shared` seed, since a later stage may split its result between workers.
    """
    pipeline: Any = getattr(sys.modules.get("webdataset.pipeline"), "DataPipeline", None)
    if pipeline is None:
        return dataset, None

    reached: list[object] = []

    def copied(node: Any, number: int) -> Any:
        if getattr(type(node), "__iter__", None) is pipeline.__iter__:
            twin, places = copy.copy(node), enumerate(node.pipeline, 100 * number + 1)
            twin.pipeline = [stage_of(node, stage, place) for place, stage in places]
        elif isinstance(getattr(node, "datasets", None), list | tuple) and _is_a_mix(node):
            twin = copy.copy(node)
            twin.datasets = [copied(d, n) for n, d in enumerate(node.datasets, 100 * number + 1)]
        else:
            return node
        return twin

    def stage_of(parent: Any, stage: Any, number: int) -> Any:
        # WebDataset draws this one from the global generator, unless it is given one.
        drawn = getattr(parent, "seed", object())
        # A stage counts its own passes, and a pipeline that repeats has many in an epoch.
        passes = epoch if parent.repetitions == 1 else epoch << 32
        if (
            _function_of(stage) == "_shuffle"
            and stage.kw.get("rng") is None
            and len(stage.args) < 3
        ):
            stage, seed = copy.copy(stage), stage.kw.get("seed")
            if seed is None or seed == drawn:
                stage.kw = stage.kw | {"seed": None, "rng": random.Random(shared + number)}
            elif isinstance(seed, int):
                stage.kw = stage.kw | {"seed": seed + epoch}
        elif _is(stage, "filters", "detshuffle") and isinstance(stage.epoch, int):
            stage = copy.copy(stage)
            stage.epoch += passes
            stage.seed = shared + number if stage.seed == drawn else stage.seed
        elif _is(stage, "shardlists", "ResampledShards"):
            stage = copy.copy(stage)
            stage.epoch += passes
            if not stage.deterministic:
                stage.deterministic, stage.seed, stage.worker_seed = True, own + number, int
        elif _is(stage, "shardlists", "SimpleShardList") and stage.seed is not None:
            stage = copy.copy(stage)
            stage.seed = stage.seed + epoch if isinstance(stage.seed, int) else shared + number
        else:
            return copied(stage, number) if hasattr(stage, "__iter__") else stage
        reached.append(stage)
        return stage

    dataset = copied(dataset, 0)
    for path, stage in find_reachable(_is_random, dataset, "dataset", avoid=reached):
        remedy = "Give the loader the pipeline itself, with resampled=True"
        if _function_of(stage) == "_shuffle" or _is(stage, "filters", "detshuffle"):
            remedy = "Use its shuffle(rng=random.Random()), also in place of shardshuffle"
        return dataset, f"stage at {path}. {remedy}."
    return dataset, None


def copy_of(node: Any) -> Any:
    """Return a pipeline that can be run without moving the counters in this one's stages."""
    if _is_a_mix(node) and isinstance(getattr(node, "datasets", None), list | tuple):
        twin = copy.copy(node)
        twin.datasets = [copy_of(each) for each in node.datasets]
        return twin
    pipeline: Any = getattr(sys.modules.get("webdataset.pipeline"), "DataPipeline", None)
    if pipeline is not None and getattr(type(node), "__iter__", None) is pipeline.__iter__:
        twin = copy.copy(node)
        twin.pipeline = [copy_of(stage) for stage in node.pipeline]
        return twin
    counts_passes = _is(node, "filters", "detshuffle") or _is(node, "shardlists", "ResampledShards")
    return copy.copy(node) if counts_passes else node
