import subprocess

import pytest

from tests.shim.machine import machine, own_machine, shared_machine

__all__ = ["machine", "own_machine", "shared_machine"]


@pytest.fixture
def build(tmp_path):
    def build(source, name, *flags):
        subprocess.run(
            ["cc", "-xc", "-", "-xnone", "-o", tmp_path / name, *flags], input=source.encode(), check=True
        )
        return tmp_path / name

    return build
