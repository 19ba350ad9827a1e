"""`gpuslice selftest`, on the mock."""

import json
import os
import subprocess

import pytest

from gpuslice.api.errors import BadInput
from gpuslice.gpu import mock, nvml
from gpuslice.gpu.discovery import discover
from gpuslice.selftest import checks
from gpuslice.selftest.checks import Verdict
from gpuslice.selftest.probe import ALLOCATORS
from gpuslice.selftest.rig import Job, ProbeFailed, Rig
from tests.shim.machine import GPUSLICE, SHIM

pytestmark = pytest.mark.skipif(not SHIM.exists(), reason="the shim is not built: it needs Linux, and `make`")

TIMED = {"idle time is lent to guarantee 20", "limit 50, alone", "guarantees 25 and 75"}


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv(mock.STATE_VARIABLE, "")  # So that it is put back.
    mock.create(tmp_path, "A100:7g.80gb,2xT4")
    mock.activate(tmp_path)
    with nvml.opened():
        yield discover()


@pytest.fixture
def bare(gpus, tmp_path):
    return Rig(gpus[1], mock.environment(tmp_path), 0.5)


@pytest.mark.slow
def test_it_passes_on_the_mock_and_leaves_nothing_behind(tmp_path):
    command = [*GPUSLICE, "selftest", "--mock", "L4", "--seconds", "0.5", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    results = {check["name"]: check for check in json.loads(done.stdout)}
    # A busy machine can spoil half a second's share, so those need only have been measured.
    assert all("% of the bare rate" in results[name]["message"] for name in TIMED)
    assert {name: check["result"] for name, check in results.items() if name not in TIMED} == {
        "discovery": "pass",
        "memory reported": "pass",
        **{f"memory limit, {allocator}": "pass" for allocator in ALLOCATORS},
        "PyTorch": "skip",
        **{f"stand-in kernels, {system}": "info" for system in ("bare", "gpuslice", "KubeShare's policy")},
    }
    assert done.returncode == any(check["result"] == "fail" for check in results.values())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_slices_that_do_not_hold_fail_their_checks(bare):
    """The probes run with no agent and no shim."""
    *_, guarantees = checks.shares(bare, bare)
    assert [check.result for check in (*checks.memory(bare, ["plain"]), guarantees)] == [Verdict.FAIL] * 3


def test_a_probe_that_dies_is_reported_with_its_last_words(bare):
    with pytest.raises(ProbeFailed, match="KeyError: 'imaginary'"):
        bare.run(Job("probe", ("memory", "imaginary", 1)))


def test_it_chooses_a_gpu_that_can_be_sliced(gpus):
    assert [checks.choose(gpus, name).index for name in (None, "2", gpus[2].uuid)] == [1, 2, 2]
    with pytest.raises(BadInput, match="one of 1, 2"):
        checks.choose(gpus, "0")
    with pytest.raises(BadInput, match="MIG mode"):
        checks.choose(gpus[:1], None)
