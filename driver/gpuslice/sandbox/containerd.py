"""Finds a containerd that knows CDI, which is 1.7 or later. conda-forge has none.

The host's own is used if it will do. Otherwise apt unpacks one into the cache, from the mirror that the
host already trusts: apt checks the archive's signature and the package's checksum, and installs nothing.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuslice.sandbox.programs import Unavailable, cached

PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
_MEND = "Install containerd 1.7 or later with your package manager; its service need not run."
_DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def find() -> Path:
    """The folder that holds `PROGRAMS`."""
    if (found := shutil.which("containerd")) and _will_do(folder := Path(found).resolve().parent):
        return folder
    return cached("containerd", _unpack) / "usr" / "bin"


def _will_do(folder: Path) -> bool:
    if not all((folder / name).is_file() for name in PROGRAMS):
        return False
    said = subprocess.run([folder / "containerd", "--version"], capture_output=True, text=True, check=False)
    version = re.search(r" v?([0-9]+)\.([0-9]+)\.", said.stdout)
    return version is not None and (int(version[1]), int(version[2])) >= (1, 7)


def _unpack(folder: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise Unavailable(
            f"real nodes need containerd, which can be fetched only where there is apt. {_MEND}"
        )
    print(f"Fetching containerd with apt (once) into {folder}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        for part in ("lists/partial", "cache", "hooks"):
            (work / part).mkdir(parents=True)
        # The host's hooks would refresh its own caches after our update.
        (work / "apt.conf").write_text(
            "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt = ["apt-get", "-qq", "-c", str(work / "apt.conf"), "-oAcquire::Languages=none"]
        apt += [f"-oDir::State::Lists={work / 'lists'}", f"-oDir::Cache={work / 'cache'}"]
        apt += ["-oAPT::Sandbox::User=root"]  # Its own user cannot reach into the cache.
        if source := _newer_debian():
            (work / "sources.list").write_text(source)
            apt += [f"-oDir::Etc::SourceList={work / 'sources.list'}", "-oDir::Etc::SourceParts=-"]
        updated = subprocess.run([*apt, "update"], capture_output=True, text=True, check=False)
        fetched = subprocess.run(
            [*apt, "download", "containerd"], cwd=work, capture_output=True, text=True, check=False
        )
        if fetched.returncode:  # A failed update alone may be about a source that we do not need.
            said = (updated.stderr + fetched.stderr).strip()
            raise Unavailable(f"apt could not fetch containerd. {_MEND} It said:\n{said}")
        subprocess.run(["dpkg-deb", "--extract", next(work.glob("*.deb")), folder], check=True)
    if not _will_do(folder / "usr" / "bin"):
        raise Unavailable(f"the containerd that apt offers is too old, or does not run here. {_MEND}")


def _newer_debian() -> str | None:
    """Debian 12 has containerd 1.6, but 13's runs on it. Other systems keep to their own sources."""
    try:
        codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    except OSError:
        return None
    if codename != "bookworm":
        return None
    targets = ["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]
    listed = subprocess.run(targets, capture_output=True, text=True, check=False).stdout
    mirror = re.search(r"^(?:bookworm|oldstable) (\S+/debian/?)$", listed, re.MULTILINE) or re.search(
        r"^(?:bookworm|oldstable) (\S+)$", listed, re.MULTILINE
    )
    return f"deb [signed-by={_DEBIAN_KEYS}] {mirror[1]} trixie main\n" if mirror else None
