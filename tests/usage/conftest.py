import pytest

from tests.usage.rig import Rig


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)
