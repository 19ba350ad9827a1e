"""`make bench NAME=hardware`, on the mock."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from benchmarks.hardware import needs
from tests.shim.machine import SHIM

pytestmark = pytest.mark.skipif(not SHIM.exists(), reason="the shim is not built: it needs Linux, and `make`")

TORCH_PYTHON = os.environ.get("GPUSLICE_TORCH_PYTHON") or (
    importlib.util.find_spec("torch") and sys.executable
)


def bench(python=sys.executable, **variables):
    settings = [f"{name}={value}" for name, value in variables.items()]
    command = ["make", "--old-file=native", "bench", "NAME=hardware", f"PYTHON={python}", *settings]
    return subprocess.run(command, cwd=needs.TOP, capture_output=True, text=True)


@pytest.fixture(scope="module")
def empty_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


def pack(package, folder):
    """An installed package and what it requires, as wheels again."""
    installed = metadata.distribution(package)
    with zipfile.ZipFile(folder / f"{installed.name}.whl", "w") as wheel:
        for file in installed.files:
            if ".." not in file.parts and file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    for needed in map(Requirement, installed.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            pack(needed.name, folder)


def test_a_missing_package_is_named_with_the_fix(empty_python):
    said = bench(empty_python).stderr
    assert "cannot import msgspec, nvidia-ml-py, typer" in said and "make hardware-wheels" in said


def test_a_misspelt_part_is_refused():
    assert "there is no part 'cots': choose from" in bench(PART="shares,cots").stderr


@pytest.mark.slow
def test_one_part_runs_with_nothing_but_a_folder_of_wheels(empty_python, tmp_path):
    for requirement in needs.requirements():
        pack(Requirement(requirement).name, tmp_path)
    assert "has no PyTorch" in bench(empty_python, WHEELS=tmp_path, OPTIONS="--cpu").stderr

    file = tmp_path / "results.json"
    done = bench(empty_python, WHEELS=tmp_path, PART="calibration", JSON=file, OPTIONS="--mock=T4")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(file.read_text())
    assert results["card"].startswith("Tesla T4") and results["driver"] in done.stdout and results["complete"]
    assert {(row["part"], row["verdict"]) for row in results["rows"]} == {("calibration", "reported")}
    assert results["rows"][0]["figure"].startswith("102 MiB")


def test_on_the_mock_alone_the_libraries_are_skipped_with_the_reason():
    done = bench(PART="cost,server", OPTIONS="--mock=T4")
    assert done.returncode == 0 and done.stdout.count("cannot run on the mock") == 6


@pytest.mark.slow
def test_the_rows_on_the_shims_assumptions_run_on_the_mock():
    done = bench(PART="assumptions", OPTIONS="--mock=T4 --seconds=0.2")
    assert "4 reported, 0 skipped, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_the_rows_on_suspension_run_on_the_mock():
    done = bench(PART="suspension", OPTIONS="--mock=T4 --seconds=0.2")
    assert "2 skipped, 0 failed" in done.stdout, done.stdout + done.stderr
    # A busy machine can spoil the rows on a lock's timeout, and on a call that waits for the restore.
    assert len(re.findall(r" met +The driver API, ", done.stdout)) == 5, done.stdout


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.skipif(not TORCH_PYTHON, reason="it needs PyTorch, here or in the Python GPUSLICE_TORCH_PYTHON")
def test_pytorchs_state_is_woken_on_the_cpu():
    done = bench(TORCH_PYTHON, PART="suspension", OPTIONS="--cpu --seconds=0.2")
    assert "0 skipped, 0 failed" in done.stdout and "OTHER OUTPUTS" not in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.skipif(not TORCH_PYTHON, reason="it needs PyTorch, here or in the Python GPUSLICE_TORCH_PYTHON")
def test_every_pytorch_case_runs_on_the_cpu(tmp_path):
    file = tmp_path / "results.json"
    done = bench(TORCH_PYTHON, PART="unchanged,cost,shares,server", JSON=file, OPTIONS="--cpu --seconds=0.1")
    assert file.exists(), done.stderr
    rows = json.loads(file.read_text())["rows"]
    assert [row for row in rows if row["verdict"] == "failed"] == []
    assert [row["verdict"] for row in rows if row["measure"].startswith("PyTorch")] == ["met"] * 8
    # A busy machine can spoil the timed ones, so those need only have been judged.
    assert sum(row["verdict"] in ("met", "missed") for row in rows if row["part"] != "unchanged") == 11
