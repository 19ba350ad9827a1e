"""What the agent, `gpuslice run` and this benchmark need of a Python in which gpuslice is not installed.

It uses only the standard library, since it runs before anything else is known to be there. Run as a script,
it prints the packages for pip.
"""

import importlib
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
PACKAGES = {"msgspec": "msgspec", "nvidia-ml-py": "pynvml", "typer": "typer"}  # with the module of each


def requirements() -> list[str]:
    """With the lowest versions that pyproject.toml allows."""
    import tomllib

    declared = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["dependencies"]
    return [line for line in declared if line.partition(">=")[0] in PACKAGES]


def lack() -> str | None:
    """What is missing, and how to get it."""
    version = "{}.{}".format(*sys.version_info)
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"{sys.executable} is Python {version}: name one of 3.11 or later with PYTHON=..."
    if missing := [package for package, module in PACKAGES.items() if not _imports(module)]:
        return (
            f"{sys.executable} cannot import {', '.join(missing)}: run `{sys.executable} -m pip install "
            f"{' '.join(missing)}`. With no network, run `make hardware-wheels PYTHON_VERSION={version}` on "
            "a machine that has one, bring its build/wheels, and add WHEELS=build/wheels here"
        )
    if not _imports("gpuslice"):
        return "gpuslice is not on Python's path: start the benchmark with `make bench NAME=hardware`"
    return None


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


if __name__ == "__main__":
    print(*requirements(), sep="\n")
