import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, deque

import pytest

import shim
from shim.batches.walk import map_leaves
from tests.support import Pair


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Row(list):
    pass


@pytest.mark.parametrize(
    "build",
    [
        lambda x: {"a": [x, (x, Pair(x, Frozen(x)))]},
        lambda x: OrderedDict(b=x, a=deque([x])),
        lambda x: defaultdict(list, a=x),
        lambda x: UserDict(a=Row([x])),
        lambda x: types.MappingProxyType({"a": x}),
    ],
)
def test_containers_keep_their_types_and_the_original_is_untouched(build):
    batch = build(1)
    assert repr(map_leaves(str, batch)) == repr(build("1"))
    assert repr(batch) == repr(build(1))


def test_a_batch_that_contains_itself_is_an_error():
    batch = []
    batch.append(batch)
    with pytest.raises(shim.ShimError, match="contains itself"):
        map_leaves(str, batch)
