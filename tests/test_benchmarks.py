import json
import os

import pytest

from benchmarks.__main__ import WORKLOADS
from benchmarks.contenders import PEERS
from benchmarks.studies import STUDIES
from tests.support import ROOT
from tests.test_packaging import python

pytestmark = pytest.mark.release
TINY = "-m", "benchmarks", "--tiny", "--json"


def test_every_peer_runs_with_and_without_workers(tmp_path):
    saved = tmp_path / "results.json"
    python(*TINY, saved, "frames", "--workers", "0", "1", cwd=ROOT)
    rows = json.loads(saved.read_text())["workloads"]["frames"]["rows"]
    assert {row["library"] for row in rows} == {*PEERS, "shim"} - {"dali"}


@pytest.mark.timeout(400)
def test_every_workload_runs_at_a_tiny_size(tmp_path):
    saved = tmp_path / "results.json"
    # torch's threads spin while another test has the other core.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    python(*TINY, saved, "--peers", "torch", "--workers", "0", cwd=ROOT, env=environment)
    results = json.loads(saved.read_text())["workloads"]
    assert list(results) == list(WORKLOADS)
    for result in results.values():
        assert all(row["samples_per_second"] > 0 for row in result["rows"])
    assert list(json.loads(saved.read_text())["studies"]) == list(STUDIES)
    python("-m", "benchmarks.chart", saved, tmp_path / "chart.svg", cwd=ROOT)
    assert all(name in (tmp_path / "chart.svg").read_text() for name in WORKLOADS)
