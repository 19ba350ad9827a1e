"""Connects to a sandbox's API server. It is apart from `api`, since the checker imports nothing of ours."""

import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from e2e.chaos.api import Api
from gpuslice.kube.connections import pool


@asynccontextmanager
async def connect(kubeconfig: Path, pki: Path) -> AsyncIterator[Api]:
    server = json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    tls = ssl.create_default_context(cafile=pki / "cluster.crt")
    tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    # With no time limit, a request that a paused server still holds is never overtaken by its repeat.
    unlimited = aiohttp.ClientTimeout()
    async with (
        pool(tls) as owner,  # It closes the connections of cancelled watches, which aiohttp leaves open.
        aiohttp.ClientSession(
            server, connector=owner.connector, connector_owner=False, timeout=unlimited
        ) as session,
    ):
        yield Api(session)
