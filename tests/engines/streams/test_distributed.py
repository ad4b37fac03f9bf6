"""partition=True on two real ranks."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import shim
from tests.support import Noisy, Stream, checks_in, flat, gathered, make, torchrun


def train(loader):
    """A DDP loop, which hangs if the ranks disagree on the number of steps. Return the rows."""
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in loader:
        rows, mask = batch if isinstance(batch, list) else (batch, torch.ones_like(batch).bool())
        model(rows.float()[:, None]).sum().backward()
        seen += rows[mask].tolist()
    return seen


def check_rank_and_size_come_from_torch_distributed(folder):
    for dataset, shuffle in ((range(11), True), (Stream(11), None)):
        for workers in (0, 2):
            options = {"partition": True, "seed": 0, "last_batch": "pad"}
            loader = make(dataset, 2, shuffle, num_workers=workers, options=options)
            for _ in range(2):
                first, second = gathered(train(loader))
                assert sorted(first + second) == list(range(11))


def check_draws_differ_between_ranks(folder):
    first, second = gathered(torch.cat(list(make(Noisy(4), 2, options={"seed": 0}))))
    assert len(torch.cat([first, second])[:, 1:].unique()) == 24


def check_different_policies_are_an_error_and_not_a_hang(folder):
    options = {"partition": True, "last_batch": ("drop", "keep")[dist.get_rank()]}
    try:
        outcome = len(list(make(range(7), 2, options=options)))
    except shim.OptionsError as error:
        outcome = "Give every rank the same options" in str(error)
    assert sum(each is True for each in gathered(outcome)) == 1


def check_different_seeds_are_an_error(folder):
    loader = make(range(40), 2, True, options={"partition": True, "seed": dist.get_rank()})
    try:
        list(loader)
        message = ""
    except shim.OptionsError as error:
        message = str(error)
    assert "shuffled this epoch differently" in "".join(gathered(message))


class Own(data.IterableDataset):
    """Each rank has rows of its own, and does not say so."""

    def __init__(self, *lengths):
        self.rows = range(100 * dist.get_rank(), 100 * dist.get_rank() + lengths[dist.get_rank()])

    def __iter__(self):
        return iter(self.rows)


def check_unequal_streams_agree_on_the_end(folder):
    for workers in (0, 1):
        for policy, lengths, expected in [
            ("pad", (3, 9), (3, 9)),
            ("pad", (5, 0), (5, 0)),
            ("drop", (5, 9), (4, 4)),
        ]:
            options = {"partition": True, "last_batch": policy}
            loader = make(Own(*lengths), 2, num_workers=workers, options=options)
            with pytest.warns(UserWarning, match="taken to be sharded|left unread"):
                rows = [train(loader), train(loader)]
            assert rows == [list(Own(*expected).rows)] * 2


def check_unequal_streams_under_keep_are_whole_and_warned_about(folder):
    stream = Own(3, 9)
    stream.rank, stream.world_size = dist.get_rank(), 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert flat(make(stream, 2, options={"partition": True})) == list(stream.rows)
    assert ["'drop' or 'pad'" in str(each.message) for each in caught] == [True]


def check_rank_0s_state_resumes_every_rank(folder):
    for dataset, shuffle in ((range(21), True), (Stream(21), None), (Own(9, 13), None)):
        options = {"partition": True, "seed": 0, "last_batch": "pad"}
        first, second = (make(dataset, 2, shuffle, options=options) for _ in range(2))
        iterator = iter(first)
        next(iterator), next(iterator)
        second.load_state_dict(gathered(first.state_dict())[0])
        assert train(second) == train(iterator)


class WithState(data.IterableDataset):
    at = 0

    def __init__(self, rows, is_declared=False):
        self.rows = rows
        if is_declared:
            self.rank, self.world_size = dist.get_rank(), 2

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def check_rank_0s_state_of_a_stream_with_its_own_state_resumes_every_rank(folder):
    rank = dist.get_rank()
    own, short = (
        range(100 * rank, 100 * rank + 9 + 4 * rank),
        range(100 * rank, 100 * rank + 9 - 7 * rank),
    )
    for arguments in ((range(21),), (own,), (own, True), (short, True)):
        options = {"partition": True, "seed": 0, "last_batch": "pad"}
        first, second = (make(WithState(*arguments), 2, options=options) for _ in range(2))
        iterator = iter(first)
        next(iterator), next(iterator)
        second.load_state_dict(gathered(first.state_dict())[0])
        assert train(second) == train(iterator), arguments


class Headed(Own):
    def __iter__(self):
        return iter([-1, *self.rows])


def check_streams_that_share_a_header_row_are_not_split_again(folder):
    with pytest.warns(UserWarning, match="taken to be sharded"):
        assert flat(make(Headed(5, 5), options={"partition": True})) == list(Headed(5, 5))


def check_ranks_of_one_replica_get_the_same_rows_and_draws(folder):
    for options in ({}, {"partition": True}):
        sampler = data.DistributedSampler(range(8), num_replicas=1, rank=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = flat(make(Noisy(8), 2, sampler=sampler, options={"seed": 0, **options}))
        assert (gathered(rows), len(rows)) == ([rows, rows], 8)
        assert ["does nothing" in str(each.message) for each in caught] == [True] * len(options)


SUBGROUPS = """
import json, pathlib, torch.distributed as dist
from tests.support import *

dist.init_process_group("gloo")
share, results = dist.get_rank() // 2, {}

class Shard(IterableDataset):
    rank, world_size = share, 2

    def __iter__(self):
        return (torch.tensor(draws()) for _ in range(8 + 4 * share))

results["draws"] = flat(make(Shard(), 2, options={"seed": 0}))[0]
for policy in ("drop", "pad"):
    options = {"partition": True, "process_id": share, "num_processes": 2, "last_batch": policy}
    # As in a pipeline, only some ranks of each replica read the second one.
    if policy == "drop" or dist.get_rank() % 2:
        results[policy] = sum(1 for _ in make(Shard(), 2, options=options))
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
"""


def test_two_replicas_of_two_ranks_agree_on_a_streams_end_and_each_on_its_draws(tmp_path):
    (tmp_path / "script.py").write_text(SUBGROUPS)
    torchrun(tmp_path, "script.py", ranks=4)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert [(each["drop"], each.get("pad")) for each in ranks] == [(4, None), (4, 6)] * 2
    assert ranks[0]["draws"] == ranks[1]["draws"] != ranks[2]["draws"] == ranks[3]["draws"]


@pytest.mark.parametrize("name", checks_in(globals()))
def test_on_two_ranks(failures, name):
    assert failures[name] == "", failures[name]
