"""Builds the C libraries into the wheel, and packs the Helm chart that the sandbox installs."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraries(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["deploy/helm/gpuslice"] = "gpuslice/sandbox/chart"
        if sys.platform != "linux":
            return  # The simulators and `check` work anywhere; the shim and the mock are Linux's alone.
        for library in ("shim", "mock"):
            subprocess.run(["make", "-C", Path(self.root, "driver", "native", library)], check=True)
        build_data["artifacts"].append("/driver/gpuslice/lib/")
        build_data["pure_python"] = False
        # The libraries use no Python ABI, so one wheel serves every Python version.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
