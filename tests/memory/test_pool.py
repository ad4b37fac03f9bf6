"""Promise 4, and the pool's bounds."""

import collections
import gc
import multiprocessing

import psutil
import pytest
import torch

from shim.memory import limits
from shim.memory.pool import Pool
from tests.support import Calls, Filled, holds, make, run_script

MB = 1 << 20


@pytest.fixture
def pools(monkeypatch):
    """Every pool that is made during the test."""
    made, build = [], Pool.__init__
    monkeypatch.setattr(
        Pool, "__init__", lambda self, *args: (build(self, *args), made.append(self))[0]
    )
    return made


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("limit", [None, 6 * MB, MB + 8192])
def test_kept_batches_survive_an_epoch_far_larger_than_the_pool(workers, limit, pools):
    loader = make(
        Filled(400, MB // 16), 4, num_workers=workers, options={"max_buffer_bytes": limit}
    )
    batches = list(loader)
    list(loader)
    assert pools[0].reserved_bytes <= (limit or 45 * MB)
    loader.close()
    pools.clear()
    gc.collect()
    assert holds(torch.cat(batches), range(400))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_view_or_an_array_keeps_its_block(workers):
    loader = make(Filled(200, MB // 16), 4, num_workers=workers)
    kept = [batch[1, :3] if i % 2 else batch.numpy()[1, :3] for i, batch in enumerate(loader)]
    assert [part.tolist() for part in kept] == [[4 * i + 1] * 3 for i in range(50)]


@pytest.mark.parametrize(("workers", "width"), [(0, MB // 16), (2, MB // 16), (2, 500)])
def test_an_array_outlives_its_tensors_move_to_shared_memory(workers, width):
    kept = []
    for batch in make(Filled(80, width), 4, num_workers=workers):
        kept.append(batch.numpy())
        batch.share_memory_()
    assert holds(torch.cat(list(map(torch.from_numpy, kept))), range(80))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_pool_stays_small_over_many_epochs_while_labels_are_collected(workers, pools):
    dataset = Calls(40, lambda i: (torch.zeros(MB // 16), i))
    loader = make(dataset, 4, num_workers=workers)
    labels = [label for _ in range(12) for _, label in loader]
    assert torch.cat(labels).tolist() == list(range(40)) * 12
    assert len(pools) == 1
    assert 0 < pools[0].reserved_bytes <= 12 * MB


def test_outgrown_blocks_are_given_back(pools):
    sizes = [20_000 * step for step in range(1, 60)]
    for size, batch in zip(
        sizes, make(sizes, None, num_workers=1, collate_fn=torch.ones), strict=True
    ):
        assert batch.sum() == size
    assert pools[0].reserved_bytes < 7 * 4 * sizes[-1]


@pytest.mark.parametrize("outliers", [{0}, {5}, {5, 9}])
def test_large_batches_among_small_ones_leave_no_large_pool(pools, outliers):
    dataset = Calls(
        160, lambda i: torch.ones(30 * MB if i in outliers else 32_000, dtype=torch.uint8)
    )
    latest, sizes = collections.deque(maxlen=20), []
    for batch in make(dataset, num_workers=2):
        latest.append(batch)
        sizes.append(pools[0].reserved_bytes)
    assert max(sizes) < 9 * 32 * MB
    assert sizes[60 if outliers == {5} else -1] < 4 * MB


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_only_the_latest_idle_loaders_keep_their_pools(workers):
    def in_use():
        pools = [each for each in gc.get_objects() if type(each) is Pool]
        return sum(pool.reserved_bytes > 0 for pool in pools), psutil.Process().num_fds()

    gc.collect()
    pools, descriptors = in_use()
    loaders = [make(Filled(8, MB // 4), 2, **workers) for _ in range(6)]
    for loader in loaders * 2:
        assert holds(torch.cat(list(loader)), range(8))
    assert in_use()[0] <= pools + 2
    assert "persistent_workers" in workers or in_use()[1] <= descriptors + 2


def test_under_ulimit_v_the_pool_leaves_the_address_space_to_the_model(tmp_path):
    source = """
        import multiprocessing, resource
        from tests.support import *

        multiprocessing.set_start_method("fork")
        torch.set_num_threads(1)
        limit = psutil.Process().memory_info().vms + (3 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        loaders = [make(Filled(16, 300_000), 4, num_workers=count) for count in (0, 1)]
        assert all(holds(torch.cat(list(loader)), range(16)) for loader in loaders)
        torch.empty(5 << 29, dtype=torch.uint8)
        print("allocated")
    """
    assert run_script(tmp_path, source).stdout == "allocated\n"


def test_a_batch_over_max_buffer_bytes_is_an_error_that_gives_both_sizes():
    loader = make(Filled(8, MB // 4), 2, num_workers=1, options={"max_buffer_bytes": MB})
    with pytest.raises(
        MemoryError, match=r"takes 2,09\d,\d+ bytes, but max_buffer_bytes is 1,048,576"
    ):
        next(iter(loader))


def check_later(batch, go):
    go.wait()
    assert (batch.numpy().T == [0, 1, 2, 3]).all()


def test_a_forked_child_keeps_its_batch_after_the_parent_drops_it():
    context = multiprocessing.get_context("fork")
    go, batches = context.Event(), iter(make(Filled(200, 10_000), 4, num_workers=1))
    child = context.Process(target=check_later, args=(next(batches), go))
    child.start()
    for _ in batches:
        pass
    go.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1000 << 10),
        ({"a/b/memory.max": "max", "a/b/memory.current": "1"}, 1000 << 10),
        (
            {"a/memory.max": "900", "a/memory.current": "700", "a/memory.stat": "inactive_file 50"},
            250,
        ),
        (
            {
                "a/memory.max": "900",
                "a/memory.current": "900",
                "a/memory.stat": "file 700\nshmem 100\nactive_file 550\ninactive_file 50",
            },
            600,
        ),
        (
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "900",
                "memory/memory.stat": "active_file 1\ntotal_active_file 30\ntotal_inactive_file 5",
            },
            35,
        ),
        ({"a/b/memory.max": "900", "a/b/memory.high": "600", "a/b/memory.current": "100"}, 500),
        ({"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}, 800),
    ],
)
def test_available_memory_respects_cgroup_limits(tmp_path, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/meminfo"] = "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"
    files["proc/self/cgroup"] = "4:memory:/docker/abc\n0::/a/b\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.available_bytes(tmp_path) == expected
