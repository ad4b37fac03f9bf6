"""The walk over a user's objects, and the paths that seeds and loader states depend on."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import wrapt

from shim.engines.auto.fork_safety import unknown_part
from shim.fetch.changes import DatasetWatch
from shim.introspection import LONG, MAX_DEPTH
from shim.sampling import generators
from tests.support import Calls, flat, make


class ClaimsToBeADict:
    @property
    def __class__(self):
        return dict


def paths(root):
    return list(generators.reachable(root, "root"))


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def test_an_object_that_falsely_claims_to_be_a_dict_is_searched_by_its_attributes():
    settings = ClaimsToBeADict()
    settings.rng = random.Random()
    assert paths([settings]) == ["root[0].rng"]


@pytest.mark.parametrize("cls", [dict, list, tuple])
def test_a_mock_of_a_container_has_no_items(cls):
    assert paths([mock.Mock(spec=cls), random.Random()]) == ["root[1]"]


def test_a_dataset_that_holds_a_false_dict_loads_with_a_seed():
    dataset = Calls(4, int)
    dataset.settings = ClaimsToBeADict()
    assert flat(make(dataset, 2, options={"seed": 0})) == [0, 1, 2, 3]


def test_a_false_dict_does_not_hide_a_change_in_a_long_list():
    rows = [ClaimsToBeADict(), *range(LONG)]
    watch = DatasetWatch(SimpleNamespace(rows=rows))
    assert watch.change_in_data(60) is None
    rows[0].label = 1
    assert watch.change_in_data(60) == "dataset.rows"


def test_a_proxy_of_a_dict_is_searched_as_a_dict():
    assert paths(wrapt.ObjectProxy({"size": 1, "rng": random.Random()})) == ["root[1]"]


def test_a_shared_generator_has_the_first_path_in_depth_first_order():
    shared = random.Random()
    root = SimpleNamespace(steps=[SimpleNamespace(rng=shared)], rng=shared, last=random.Random())
    assert paths(root) == ["root.steps[0].rng", "root.last"]


def test_a_long_list_is_searched_only_if_its_first_item_holds_a_generator():
    rest = [*range(LONG), random.Random()]
    assert paths([random.Random(), [None, *rest]]) == ["root[0]"]
    assert paths([[random.Random()], *rest]) == ["root[0][0]", f"root[{LONG + 1}]"]


def test_the_search_ends_at_its_depth_limit():
    assert paths(nested(random.Random(), MAX_DEPTH)) == ["root" + "[0]" * MAX_DEPTH]
    assert paths(nested(random.Random(), MAX_DEPTH + 1)) == []


def test_the_fork_check_looks_inside_a_subclass_of_str_and_names_the_shortest_path():
    name = type("Name", (str,), {})()
    name.rows = (row for row in "ab")
    dataset = SimpleNamespace(far=SimpleNamespace(name=name), near=name)
    assert unknown_part(dataset, None) == "dataset.near.rows (generator)"
