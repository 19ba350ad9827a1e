"""Builds the files of a release into dist/, and publishes nothing. The release workflow publishes them.

    .venv/bin/python -m deploy.release v0.3.0 --repository OWNER/NAME --server https://github.com

It prints the version and the addresses as `name=value` lines, which the workflow takes as outputs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.sandbox import programs

TOP = Path(__file__).parents[1]
CHART = "deploy/helm/gpuslice"
UV = Path(sys.executable).with_name("uv")
# Each machine, with the Debian package of its compiler.
MACHINES = {"x86_64": "gcc-x86-64-linux-gnu", "aarch64": "gcc-aarch64-linux-gnu"}
# The shim is loaded into users' images, so the wheels may need no newer glibc than it promises.
POLICY = "manylinux_2_17"

# Python, Helm and image tags all accept a version that is spelled like this.
_TAG = re.compile(r"v((?:0|[1-9][0-9]*)(?:\.(?:0|[1-9][0-9]*)){2}(?:-rc\.[1-9][0-9]*)?)")
_PATH_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"


def version_of(tag: str, top: Path) -> str:
    """Returns the tag's version. Raises `BadInput` unless the package, chart and changelog all have it."""
    if not (found := _TAG.fullmatch(tag)):
        raise BadInput(f"{tag[:80]!r} is not a release's tag: write one such as v1.2.3 or v1.2.3-rc.1")
    version = found[1]
    chart = yaml.safe_load((top / CHART / "Chart.yaml").read_text())
    package = re.findall(r'^__version__ = "(.*)"', (top / "driver/gpuslice/__init__.py").read_text(), re.M)
    stated = {
        "__version__ in driver/gpuslice/__init__.py": "".join(package),
        f"version in {CHART}/Chart.yaml": chart["version"],
        f"appVersion in {CHART}/Chart.yaml": chart["appVersion"],
        "the first section of CHANGELOG.md": "".join(
            re.findall(r"^## (\S+)", (top / "CHANGELOG.md").read_text(), re.M)[:1]
        ),
    }
    if wrong := [f"{where} is {its}" for where, its in stated.items() if its != version]:
        raise BadInput(f"the tag is {tag}, but {', and '.join(wrong)}: write {version} there, and tag again")
    return version


def image_of(server: str, repository: str) -> str:
    """Returns the repository's own address in the container registry of the GitHub server that hosts it."""
    host, path = urlsplit(server).hostname, repository.lower()
    if not host:
        raise BadInput(f"the server {server[:80]!r} is not a URL: write one such as https://github.com")
    if not re.fullmatch(f"{_PATH_PART}/{_PATH_PART}", path):
        raise BadInput(f"the repository {repository[:80]!r} cannot name an image: write it as OWNER/NAME")
    return f"{'ghcr.io' if host == 'github.com' else f'containers.{host}'}/{path}"


def build_chart(top: Path, image: str, folder: Path) -> None:
    """Packs the chart with `image` as its default.

    The image's tag stays empty, which means the chart's version, so that no upgrade carries an old one over.
    """
    with tempfile.TemporaryDirectory() as scratch:
        values = Path(shutil.copytree(top / CHART, Path(scratch, "gpuslice")), "values.yaml")
        # As text, because `helm show values` should keep the comments.
        text, count = re.subn(
            r"^image:\n(?:  #.*\n)*  repository: .*",
            f"image:\n  # The image that was published with this chart.\n  repository: {image}",
            values.read_text(),
            flags=re.M,
        )
        if count != 1:
            raise GpusliceError(f"{CHART}/values.yaml: image.repository must be the first key of image")
        values.write_text(text)
        _run(programs.kubernetes() / "helm", "package", values.parent, "--destination", folder)


def build_packages(top: Path, machines: Iterable[str], folder: Path) -> None:
    """Builds the source distribution, and from it a wheel for each machine.

    auditwheel gives each wheel its tag, and refuses one whose libraries need more than that tag promises.
    """
    compilers = {machine: f"{machine}-linux-gnu-gcc" for machine in machines}
    if missing := [MACHINES[machine] for machine, name in compilers.items() if not shutil.which(name)]:
        raise GpusliceError(f"a compiler is missing: run `apt-get install {' '.join(missing)}`")
    build = (UV, "build", "--quiet", "--python", sys.executable, "--no-create-gitignore", "--out-dir")
    _run(*build, folder, "--sdist", top)
    (source,) = folder.glob("*.tar.gz")
    for machine, compiler in compilers.items():
        with tempfile.TemporaryDirectory() as scratch:
            _run(*build, scratch, "--wheel", source, CC=compiler, _PYTHON_HOST_PLATFORM=f"linux-{machine}")
            (wheel,) = Path(scratch).glob("*.whl")
            tool = (UV, "tool", "run", "--quiet", "--python", sys.executable, "--with=patchelf")
            _run(*tool, "auditwheel>=6.4", "repair", "--wheel-dir", scratch + "/tagged", wheel)
            (tagged,) = Path(scratch, "tagged").iterdir()
            if f"{POLICY}_{machine}" not in tagged.name:
                raise GpusliceError(
                    f"{tagged.name} is not {POLICY}: bind the newer symbols in driver/native/shim/glibc.h"
                )
            shutil.move(tagged, folder)


def notes(version: str, image: str, source: str) -> str:
    return f"""\
Read the [changelog]({source}/CHANGELOG.md) and the [requirements]({source}/docs/guides/install.md) first.

```sh
helm install gpuslice oci://{image}/charts/gpuslice --version {version} --namespace gpuslice-system
```

The chart runs the image `{image}:{version}`, for amd64 and arm64. For the `gpuslice` command, install one
of the wheels below on Linux, or the source distribution elsewhere.
"""


def _run(*command: str | Path, **variables: str) -> None:
    """Keeps the command's output off stdout, which the workflow reads."""
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GpusliceError(f"{Path(command[0]).name} {command[1]} failed:\n{done.stdout}{done.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tag", help="the release's tag, such as v1.2.3")
    parser.add_argument("--repository", required=True, help="the GitHub repository, as OWNER/NAME")
    parser.add_argument("--server", required=True, help="the URL of its GitHub server")
    parser.add_argument("--machine", action="append", choices=MACHINES, help="build only this wheel")
    given, folder = parser.parse_args(), TOP / "dist"
    try:
        version, image = version_of(given.tag, TOP), image_of(given.server, given.repository)
        shutil.rmtree(folder, ignore_errors=True)
        build_packages(TOP, given.machine or MACHINES, folder)
        build_chart(TOP, image, folder)
    except GpusliceError as error:
        sys.exit(f"release: {error}")
    source = f"{given.server.rstrip('/')}/{given.repository}/blob/{given.tag}"
    (folder / "notes.md").write_text(notes(version, image, source))
    print(f"version={version}", f"registry={image.partition('/')[0]}", f"image={image}", sep="\n")


if __name__ == "__main__":
    main()
