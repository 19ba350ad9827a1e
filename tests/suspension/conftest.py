import pytest

from gpuslice.controller import binder
from tests.suspension.rig import Rig


@pytest.fixture
def new_rig(monkeypatch):
    def make(*args, **options):
        made.append(Rig(*args, **options))
        return made[-1]

    made = []
    monkeypatch.setattr(binder, "_CLAIM_WATCH_LAG", 0)
    yield make
    for each in made:
        each.stop()


@pytest.fixture
def rig(new_rig):
    return new_rig()
