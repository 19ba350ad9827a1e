import sys
from pathlib import Path

import pytest

from gpuslice.gpu import mock
from gpuslice.gpu.mock_spec import Costs

if sys.platform != "linux":
    collect_ignore = [
        path.name for path in Path(__file__).parent.glob("test_*.py") if path.stem != "test_setup"
    ]


@pytest.fixture
def state(tmp_path):
    """Two A100s that switch contexts for nothing, so that expected times are round."""
    if sys.platform != "linux":
        pytest.skip("the mock GPU needs Linux")
    mock.create(tmp_path / "mock", "2xA100", costs=Costs(switch=0))
    return tmp_path / "mock"
