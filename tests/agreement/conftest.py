import pytest

from tests.agreement.oracle import PLANE_OPTIONS


@pytest.fixture(scope="module")
def plane(start_plane):
    return start_plane(**PLANE_OPTIONS)
