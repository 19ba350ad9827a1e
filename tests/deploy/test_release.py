"""What can be checked of a release on a machine that publishes nothing."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import pytest
import yaml

from deploy import release
from gpuslice import __version__
from gpuslice.api.errors import GpusliceError
from gpuslice.commands.doctor.versions import TOOLKIT, parse_version
from gpuslice.sandbox import apt, programs
from tests.cluster import skip_if_unavailable

WORKFLOW = yaml.safe_load((release.TOP / ".github/workflows/release.yaml").read_text())
JOBS = WORKFLOW["jobs"]
VERSIONED = ("driver/gpuslice/__init__.py", f"{release.CHART}/Chart.yaml", "CHANGELOG.md")


def checkout(folder, package="1.2.3", chart="1.2.3", app="1.2.3", changelog="1.2.3"):
    texts = (
        f'__version__ = "{package}"\n',
        f"version: {chart}\nappVersion: {app}\n",
        f"# Changelog\n\n## {changelog}\n\n## 1.2.3\n",
    )
    for name, text in zip(VERSIONED, texts, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("version", ["1.2.3", "1.10.0-rc.2"])
def test_a_tag_that_agrees_with_every_file_gives_the_version(version, tmp_path):
    assert release.version_of(f"v{version}", checkout(tmp_path, *[version] * 4)) == version


@pytest.mark.parametrize(
    ("stale", "said"),
    [
        ({"package": "1.2.2"}, "__version__ in driver/gpuslice/__init__.py is 1.2.2"),
        ({"chart": "1.2.2"}, "version in deploy/helm/gpuslice/Chart.yaml is 1.2.2"),
        ({"app": "1.2"}, "appVersion in deploy/helm/gpuslice/Chart.yaml is 1.2"),
        ({"changelog": "Unreleased"}, "the first section of CHANGELOG.md is Unreleased"),
    ],
)
def test_a_tag_that_disagrees_with_a_file_is_refused(stale, said, tmp_path):
    with pytest.raises(GpusliceError, match=re.escape(f"but {said}: write 1.2.3 there")):
        release.version_of("v1.2.3", checkout(tmp_path, **stale))


@pytest.mark.parametrize("tag", ["1.2.3", "v1.2", "v1.02.3", "v1.2.3+build", "v1.2.3\nimage=x", "version-1"])
def test_a_tag_that_is_no_version_is_refused(tag, tmp_path):
    with pytest.raises(GpusliceError, match="is not a release's tag"):
        release.version_of(tag, checkout(tmp_path))


def test_this_checkout_lacks_at_most_its_changelog_for_a_release(tmp_path):
    checkout(tmp_path, changelog=__version__)
    for name in VERSIONED[:2]:
        shutil.copy(release.TOP / name, tmp_path / name)
    assert release.version_of(f"v{__version__}", tmp_path) == __version__


def test_the_image_is_named_after_the_repository_on_its_own_server():
    assert release.image_of("https://github.com", "Some-Org/GPUslice") == "ghcr.io/some-org/gpuslice"
    assert release.image_of("https://git.example.com/", "a/b") == "containers.git.example.com/a/b"
    for server, repository in ("github.com", "a/b"), ("https://github.com", "b"), ("https://x", "a/.b"):
        with pytest.raises(GpusliceError, match="write"):
            release.image_of(server, repository)


def test_a_refused_tag_ends_the_command_before_it_builds():
    command = [sys.executable, "-m", "deploy.release", "v99.0.0", "--repository=a/b", "--server=https://x"]
    done = subprocess.run(command, cwd=release.TOP, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("release: the tag is v99.0.0, but __version__")


@pytest.mark.cluster
def test_every_container_of_the_packed_chart_runs_the_published_image(tmp_path):
    image = "registry.example.com/org/gpuslice"
    with skip_if_unavailable():
        release.build_chart(release.TOP, image, tmp_path)
    packed = tmp_path / f"gpuslice-{__version__}.tgz"
    command = [programs.kubernetes() / "helm", "template", packed, "--kube-version=1.35.0"]
    rendered = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"^ *image: \"?([^\"\n]+)", rendered, re.M)) == {f"{image}:{__version__}"}


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(("machine", "elf_machine"), [("x86_64", 62), ("aarch64", 183)])
def test_a_wheel_holds_its_own_machines_libraries_and_says_so(machine, elf_machine, tmp_path):
    if not shutil.which(f"{machine}-linux-gnu-gcc"):
        pytest.skip(f"there is no {machine}-linux-gnu-gcc")
    release.build_packages(release.TOP, [machine], tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-py3-none-" in wheel.name and f"manylinux_2_17_{machine}" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        libraries = {name: archive.read(name) for name in archive.namelist() if ".so" in name}
    assert {"gpuslice/lib/libgpuslice.so", "gpuslice/lib/mock/libcuda.so.1"} <= set(libraries)
    assert {int.from_bytes(each[18:20], "little") for each in libraries.values()} == {elf_machine}


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("machine", release.MACHINES)
def test_the_images_dependencies_have_wheels_for_each_machine(machine):
    """The image has no C++ or Rust compiler with which to build them."""
    target = ["--python-version=3.13", f"--python-platform={machine}-manylinux_2_36", "--only-binary=:all:"]
    subprocess.run([release.UV, "pip", "compile", "-q", *target, release.TOP / "pyproject.toml"], check=True)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("library", ["shim", "mock"])
def test_the_headers_of_the_images_base_ask_for_no_newer_glibc(library, tmp_path):
    """Debian 13's name symbols of glibc 2.38, which an older machine cannot link and a newer one records."""
    with skip_if_unavailable():
        unpack = partial(apt.unpack, "libc6-dev", fix="Run this test on Debian or Ubuntu.")
        headers = programs.cached("libc-headers", unpack) / "usr/include"
    flags = f"CFLAGS=-O2 -isystem {headers} -isystem {headers}/{platform.machine()}-linux-gnu"
    subprocess.run(
        ["make", "-sC", release.TOP / "driver/native" / library, f"OUT={tmp_path}", flags], check=True
    )
    built = [each.read_bytes() for each in tmp_path.iterdir()]
    assert built and not any(b"__isoc23_" in each for each in built)


def test_a_missing_compiler_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(GpusliceError, match="apt-get install gcc-aarch64-linux-gnu"):
        release.build_packages(release.TOP, ["aarch64"], tmp_path)


def test_only_jobs_that_follow_the_tag_check_and_the_tests_may_publish():
    def before(name):
        needs = JOBS[name].get("needs", [])
        needs = [needs] if isinstance(needs, str) else needs
        return {*needs, *(earlier for each in needs for earlier in before(each))}

    rights = {
        name: [scope for scope, level in job["permissions"].items() if level == "write"]
        for name, job in JOBS.items()
    }
    assert WORKFLOW["permissions"] == {}
    assert rights == {"build": [], "test": [], "registry": ["packages"], "announce": ["contents"]}
    assert all({"build", "test"} <= before(name) for name, scopes in rights.items() if scopes)
    assert not any("if" in job for job in JOBS.values())


def test_no_expression_is_pasted_into_a_script():
    scripts = [step.get("run", "") for job in JOBS.values() for step in job.get("steps", ())]
    assert [each for each in scripts if "${{" in each] == []


def test_the_doctor_knows_the_toolkit_that_the_image_has():
    (image,) = re.findall(r"^ARG TOOLKIT=.*:(.*)", (release.TOP / "deploy/Dockerfile").read_text(), re.M)
    assert parse_version(image) == TOOLKIT
