"""Who gave a new loader's sampler its generator.

torchdata and accelerate make one for a shuffled loader, and the seed decides that one. The caller's
own decides the order, as in torch. The two look alike, so we note which it is as a loader is built.
"""

import contextlib
import weakref
from typing import Any

from torch.utils.data import DataLoader

from shim.loader import framework
from shim.loader.dataloader import is_ours
from shim.patches import accelerate, torch_data, torchdata
from shim.sampling import generators, samplers
from shim.scopes.on_construct import ScopedFramework, TakeoverRequest

# A later loader may find a library's generator in one of these samplers.
_without_callers_generator: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _has_callers_generator(loader: DataLoader[Any], is_made_here: bool) -> bool:
    *_, sampler = samplers.layers(torch_data.index_sampler(loader))
    if getattr(sampler, "generator", None) is not None and not is_made_here:
        return id(sampler) not in _without_callers_generator
    with contextlib.suppress(TypeError):  # A plain list cannot be watched, nor be given one.
        _without_callers_generator[id(sampler)] = sampler
    return False


class GeneratorOrigin(ScopedFramework):
    def on_construct(self, request: TakeoverRequest) -> None:
        rebuild = accelerate.rebuild_of(request.loader)
        if is_ours(rebuild.source):
            return  # The copy gets the tags of its source.
        is_made_here = rebuild.has_made_generator or torchdata.is_making_sampler_of(request.loader)
        if _has_callers_generator(request.loader, is_made_here):
            request.then.append(lambda runtime, _: runtime.tags.add(generators.GIVEN_BY_CALLER))


framework.register(GeneratorOrigin())
