"""Drives the machine's own Chromium, which is kept off the network."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if not (program := next(filter(None, map(shutil.which, _NAMES)), None)):
        lack = pytest.fail if os.environ.get("GPUSLICE_REQUIRE_BROWSER") == "1" else pytest.skip
        lack(f"none of {', '.join(_NAMES)} is on PATH: install your system's package chromium")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_OFFLINE)) as browser,
    ):
        yield browser
