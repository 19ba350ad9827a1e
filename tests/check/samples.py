"""Manifests for `gpuslice check`, and a way to run it."""

import json
import sys
from typing import NamedTuple

import pytest
import yaml

from gpuslice.cli.main import main
from tests.agreement.oracle import manifest
from tests.scheduling.builders import gpu

ATTRIBUTES = 'device.attributes["gpuslice.dev"]'


def selectors(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name="gpuslice.dev", *expressions, **spec):
    return manifest(
        "DeviceClass",
        name,
        spec={"selectors": selectors('device.driver == "gpuslice.dev"', *expressions)} | spec,
    )


def gpu_slice():
    devices = [
        gpu(0, "80Gi", productName="NVIDIA A100", architecture="Ampere", cudaVersion={"version": "12.8.0"}),
        gpu(
            1, "24Gi", productName="NVIDIA L4", architecture="Ada Lovelace", cudaVersion={"version": "12.8.0"}
        ),
    ]
    pool = {"name": "node-a", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpuslice.dev", "nodeName": "node-a", "pool": pool, "devices": devices}
    return manifest("ResourceSlice", "node-a", spec=spec)


def claim(name="mine", *expressions, amounts=None, devices=None, **exactly):
    exactly = {"deviceClassName": "gpuslice.dev", "selectors": selectors(*expressions)} | exactly
    exactly |= {"capacity": {"requests": amounts}} if amounts else {}
    requests = [{"name": "gpu", "exactly": exactly}]
    return manifest("ResourceClaim", name, spec={"devices": {"requests": requests} | (devices or {})})


def holder(name, device, memory):
    result = {"request": "gpu", "driver": "gpuslice.dev", "pool": "node-a", "device": device}
    result |= {
        "shareID": "7d8f3f0e-0000-4000-8000-000000000000",
        "consumedCapacity": {"memory": memory, "compute": "1"},
    }
    return claim(name) | {"status": {"allocation": {"devices": {"results": [result]}}}}


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def verdicts(self):
        return json.loads(self.out)

    @property
    def verdict(self):
        (only,) = self.verdicts
        return only


def as_yaml(*objects):
    return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """`check(*files, flags=...)`, where a file is bytes, text or a list of objects. It finds no cluster."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.chdir(tmp_path)

    def run(*files, flags=("--json",)):
        for at, file in enumerate(files):
            text = as_yaml(*file) if isinstance(file, list) else file
            (tmp_path / f"{at}.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        monkeypatch.setattr(
            sys, "argv", ["gpuslice", "check", *(f"{at}.yaml" for at in range(len(files))), *flags]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capsys.readouterr())

    return run
