"""`gpuslice selftest`, on the mock."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.commands.selftest import checks
from gpuslice.commands.selftest.checks import Verdict
from gpuslice.commands.selftest.child import Child, ProbeFailed
from gpuslice.commands.selftest.probe import ALLOCATORS
from gpuslice.commands.selftest.rig import Job, Rig
from gpuslice.gpu import mock, mock_faults, nvml
from gpuslice.gpu.discovery import discover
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
    assert all("% of the rate without gpuslice" in results[name]["message"] for name in TIMED)
    assert {name: check["result"] for name, check in results.items() if name not in TIMED} == {
        "discovery": "pass",
        "memory reported": "pass",
        **{f"memory limit, {allocator}": "pass" for allocator in ALLOCATORS},
        "memory imported through a shareable handle": "info",
        "memory imported through an IPC handle": "info",
        "PyTorch": "skip",
        "suspension, the driver's calls alone": "pass",
        "suspension, an idle slice": "pass",
        "suspension, PyTorch": "skip",
        **{f"stand-in kernels, {system}": "info" for system in ("bare", "gpuslice", "KubeShare's policy")},
    }
    assert done.returncode == any(check["result"] == "fail" for check in results.values())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_slices_that_do_not_hold_fail_their_checks(bare):
    """The probes run with no agent and no shim."""
    *_, guarantees = checks.shares(bare, bare)
    assert [check.result for check in (*checks.memory(bare, ["plain"]), guarantees)] == [Verdict.FAIL] * 3


@pytest.mark.parametrize(
    ("fault", "said"),
    [("restore-corrupt", "the data has CHANGED"), ("checkpoint-fail", "CUDA_ERROR_UNKNOWN")],
)
def test_a_driver_that_spoils_a_round_trip_fails_the_check_of_suspension(bare, tmp_path, fault, said):
    mock_faults.inject(tmp_path, 1, fault)
    (check,) = checks.suspension(bare, "absent")
    assert check.result is Verdict.FAIL and said in check.message


def test_suspension_is_skipped_on_an_old_driver(bare):
    old = replace(bare, gpu=replace(bare.gpu, driver_version="565.57.1"))
    (check,) = checks.suspension(old, None)
    assert check.result is Verdict.SKIP and "needs driver 570 or later" in check.message


def test_a_probe_that_dies_is_reported_with_its_last_words(bare):
    with pytest.raises(ProbeFailed, match="KeyError: 'imaginary'"):
        bare.run(Job("probe", ("memory", "imaginary", 1)))


def test_a_probe_that_hangs_is_reported_with_where_it_was():
    code = (
        "import signal; from gpuslice.commands.selftest.probe import serve\n"
        "def stuck(): signal.pause()\n"
        "serve({'stuck': lambda: print(end='noise') or stuck})"
    )
    with Child("the probe", [sys.executable, "-c", code, "stuck"], os.environ) as child:
        child.expect("ready")
        child.go()
        with pytest.raises(ProbeFailed, match="the probe gave no 'result'") as caught:
            child.expect("result", 0.2)
    assert "in serve" in caught.value.__notes__[0]


def test_the_check_of_managed_memory_can_be_left_out(bare, monkeypatch):
    monkeypatch.setattr(checks, "ALLOCATORS", {name: ALLOCATORS[name] for name in ("managed", "plain")})
    with closing(checks.run(bare.gpu, bare.environment, 0.5, on_mock=True, managed=False)) as run:
        _, _, *allocators = itertools.islice(run, 4)
    assert [(check.name, check.result) for check in allocators] == [
        ("memory limit, plain", Verdict.PASS),
        ("memory limit, managed", Verdict.SKIP),
    ]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"imported": {"importer": 256 << 20}}, "NVML bills the importer: +256 MiB"),
        ({"imported": {"importer": 2 << 20}}, "NVML does not bill the importer: +2 MiB"),
        (
            {"imported": {"importer": 0}, "released": {"importer": 0, "exporter": -256 << 20}},
            "+0 MiB for the importer and -256 for the exporter",
        ),
        ({"held": 1}, "NVML does not list the processes"),
    ],
)
def test_it_says_whom_nvml_bills_for_imported_memory(changes, said):
    assert said in checks.billing("imported", changes).message


def test_it_chooses_a_gpu_that_can_be_sliced(gpus):
    assert [checks.choose(gpus, name).index for name in (None, "2", gpus[2].uuid)] == [1, 2, 2]
    with pytest.raises(BadInput, match="one of 1, 2"):
        checks.choose(gpus, "0")
    with pytest.raises(BadInput, match="MIG mode"):
        checks.choose(gpus[:1], None)
