import subprocess
import sys

import msgspec
import pytest

from gpuslice.gpu import mock
from gpuslice.gpu.discovery import Gpu
from gpuslice.sandbox.hollow import as_discovered

DISCOVER = """
import pathlib, sys, msgspec
from gpuslice.gpu.discovery import discover
sys.stdout.buffer.write(msgspec.json.encode(discover(pathlib.Path(sys.argv[1]))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the mock GPU needs Linux")
@pytest.mark.parametrize(
    "spec", ["3xA100,2xL4,T4", "L4,3xH100", "A100:3g.40gb+2g.20gb,A100,H100:7g.80gb,2xH100"]
)
def test_a_hollow_node_offers_what_the_plugin_would_find(tmp_path, spec):
    mock.create(tmp_path, spec, seed="node")
    command = [sys.executable, "-c", DISCOVER, mock.sysfs(tmp_path)]
    found = msgspec.json.decode(
        subprocess.check_output(command, env=mock.environment(tmp_path)), type=list[Gpu]
    )
    assert list(as_discovered(spec, "node")) == found
