import io
import sys

import pytest

from gpuslice.cli.main import main
from tests.check.samples import Ran


@pytest.fixture
def gpuslice(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, with no cluster."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["gpuslice", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capsys.readouterr())

    return run
