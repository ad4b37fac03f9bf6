"""webdataset's shuffles, which seed themselves from the clock. webdataset >= 0.2.86, < 2."""

import copy
import random
import sys
from typing import Any

from torch.utils.data import ChainDataset

from shim.introspection import find_reachable
from shim.patches import call_stack


def _is_a(node: object, module: str, name: str) -> bool:
    """Whether `node` is an instance of the class `webdataset.<module>.<name>`."""
    cls = getattr(sys.modules.get(f"webdataset.{module}"), name, ())
    return issubclass(type(node), cls)


def _function_name(stage: Any) -> str | None:
    """Return the name of the function that a filter stage runs, or None for any other stage."""
    if not _is_a(stage, "filters", "FilterFunction"):
        return None
    return getattr(stage.f, "__name__", None)


def _is_shuffle_without_rng(stage: Any) -> bool:
    """Whether this is a shuffle that was given no generator, by keyword or as a third argument."""
    if _function_name(stage) != "_shuffle":
        return False
    return stage.kw.get("rng") is None and len(stage.args) < 3


def _is_random(stage: Any) -> bool:
    """Whether a stage draws random numbers from a generator that it makes itself.

    A generator that a shuffle is given is seeded like any other that a dataset holds.
    """
    if _is_shuffle_without_rng(stage):
        # `shardshuffle=False` leaves a shuffle with no buffer.
        return bool(stage.args[:1] != (False,))
    return (
        _function_name(stage) == "resampled_"
        or _is_a(stage, "shardlists", "ResampledShards")
        or _is_a(stage, "filters", "detshuffle")
    )


def _is_a_mix(node: object) -> bool:
    is_theirs = _is_a(node, "mix", "RandomMix") or _is_a(node, "mix", "RoundRobin")
    return is_theirs or type(node) is ChainDataset


def _is_a_pipeline(node: object) -> bool:
    """Whether it is a DataPipeline that runs its stages in webdataset's own way."""
    pipeline: Any = getattr(sys.modules.get("webdataset.pipeline"), "DataPipeline", None)
    return pipeline is not None and getattr(type(node), "__iter__", None) is pipeline.__iter__


def _is_a_mix_of_a_list(node: object) -> bool:
    return isinstance(getattr(node, "datasets", None), list | tuple) and _is_a_mix(node)


def is_shuffled_after(loader: object) -> bool:
    """Whether a pipeline, such as a WebLoader, is starting `loader` and shuffles by the clock."""
    for frame in call_stack.calls_to(("invoke",), "webdataset.pipeline"):
        stages = getattr(call_stack.first_argument(frame), "pipeline", None)
        if not stages:
            continue
        first, *later = stages
        if first is loader:
            shuffles = [stage for stage in later if _function_name(stage) == "_shuffle"]
            return any(_is_random(stage) and stage.kw.get("seed") is None for stage in shuffles)
    return False


def seeded(dataset: Any, epoch: int, shared: int, own: int) -> tuple[Any, str | None]:
    """Return a copy of `dataset` whose stages follow the seeds, and advice on any that cannot.

    A shuffle gets the `shared` seed, since a later stage may split its result between workers.
    Shards that are resampled get this worker's `own` seed.
    """
    if not hasattr(sys.modules.get("webdataset.pipeline"), "DataPipeline"):
        return dataset, None

    seeded_stages: list[object] = []

    def copy_with_seeds(node: Any, number: int) -> Any:
        """Copy a pipeline or a mix. Each part gets its own number, which is added to its seed."""
        first_number = 100 * number + 1
        if _is_a_pipeline(node):
            clone = copy.copy(node)
            stages = enumerate(node.pipeline, first_number)
            clone.pipeline = [seed_stage(node, stage, place) for place, stage in stages]
        elif _is_a_mix_of_a_list(node):
            clone = copy.copy(node)
            sources = enumerate(node.datasets, first_number)
            clone.datasets = [copy_with_seeds(source, place) for place, source in sources]
        else:
            return node
        return clone

    def seed_stage(parent: Any, stage: Any, number: int) -> Any:
        """Return a seeded copy of a stage, or the stage itself if it has nothing to seed."""
        # WebDataset draws its own seed from the global generator, unless it is given one.
        parents_seed = getattr(parent, "seed", object())
        # A stage counts its own passes, and a pipeline that repeats has many in an epoch.
        passes = epoch if parent.repetitions == 1 else epoch << 32
        if _is_shuffle_without_rng(stage):
            stage = copy.copy(stage)
            seed = stage.kw.get("seed")
            if seed is None or seed == parents_seed:
                stage.kw = stage.kw | {"seed": None, "rng": random.Random(shared + number)}
            elif isinstance(seed, int):
                stage.kw = stage.kw | {"seed": seed + epoch}
        elif _is_a(stage, "filters", "detshuffle") and isinstance(stage.epoch, int):
            stage = copy.copy(stage)
            stage.epoch += passes
            if stage.seed == parents_seed:
                stage.seed = shared + number
        elif _is_a(stage, "shardlists", "ResampledShards"):
            stage = copy.copy(stage)
            stage.epoch += passes
            if not stage.deterministic:
                stage.deterministic = True
                stage.seed = own + number
                stage.worker_seed = int  # The stage calls this, and gets 0 in every worker.
        elif _is_a(stage, "shardlists", "SimpleShardList") and stage.seed is not None:
            stage = copy.copy(stage)
            if isinstance(stage.seed, int):
                stage.seed += epoch
            else:
                stage.seed = shared + number
        elif hasattr(stage, "__iter__"):
            return copy_with_seeds(stage, number)
        else:
            return stage
        seeded_stages.append(stage)
        return stage

    dataset = copy_with_seeds(dataset, 0)
    for path, stage in find_reachable(_is_random, dataset, "dataset", avoid=seeded_stages):
        remedy = "Give the loader the pipeline itself, with resampled=True"
        if _function_name(stage) == "_shuffle" or _is_a(stage, "filters", "detshuffle"):
            remedy = "Use its shuffle(rng=random.Random()), also in place of shardshuffle"
        return dataset, f"stage at {path}. {remedy}."
    return dataset, None


def copy_of(node: Any) -> Any:
    """Return a pipeline that can be run without moving the counters in this one's stages."""
    if _is_a_mix_of_a_list(node):
        twin = copy.copy(node)
        twin.datasets = [copy_of(each) for each in node.datasets]
        return twin
    if _is_a_pipeline(node):
        twin = copy.copy(node)
        twin.pipeline = [copy_of(stage) for stage in node.pipeline]
        return twin
    if _is_a(node, "filters", "detshuffle") or _is_a(node, "shardlists", "ResampledShards"):
        return copy.copy(node)
    return node
