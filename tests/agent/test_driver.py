"""When the agent looks for GPUs, and what it makes of NVML's readings."""

import asyncio
import os
from contextlib import closing

import pytest

from gpuslice.agent import driver, processes
from gpuslice.agent.audit import Audit
from gpuslice.agent.control import Slice
from gpuslice.agent.node import Node
from gpuslice.agent.store import Record, Store
from gpuslice.agent.tenant import Client
from gpuslice.gpu import mock
from gpuslice.gpu.usage import Utilisation
from gpuslice.sharing.adaptive import Adaptive
from gpuslice.sharing.policy import Settings


async def test_cards_that_are_all_in_mig_mode_are_looked_for_once(tmp_path, monkeypatch):
    mock.create(tmp_path / "mock", "A100:3g.40gb")
    monkeypatch.setenv(mock.STATE_VARIABLE, os.fspath(tmp_path / "mock"))  # So that it is put back.
    mock.activate(tmp_path / "mock")
    with closing(Node(Store(tmp_path), None)) as node:
        nvml, looks = driver.Driver(node, None), []
        await nvml.open()
        nvml._session.close()
        monkeypatch.setattr(nvml, "open", lambda: looks.append(1) or asyncio.sleep(0))
        looking = asyncio.create_task(nvml.keep_looking())
        await asyncio.sleep(0)
        looking.cancel()
    assert (nvml.gpus, looks) == ((), [])


async def test_memory_that_is_freed_while_nvml_is_read_is_not_charged(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_AUDIT_SECONDS", 0)
    with closing(Node(Store(tmp_path), lambda now: Adaptive(Settings(), now))) as node:
        node.add(Record(slice=Slice(id="one", gpu="GPU-0", memory=1000, compute=10)))
        tenant, client = node.tenants["one"], Client(None, processes.identify(os.getpid()))
        tenant.clients.append(client)
        nvml, unseen = driver.Driver(node, None), []
        nvml.audits["GPU-0"] = Audit("GPU-0")

        async def read(*_):
            unseen.append(tenant.ledger.unseen)
            if len(unseen) > 4:
                raise EOFError
            tenant.ledger.keep(client.holder, 900)
            tenant.ledger.keep(client.holder, 100)
            return {"GPU-0": ({os.getpid(): 930}, Utilisation({}, {}))}

        monkeypatch.setattr(nvml, "read", read)
        with pytest.raises(EOFError):
            await nvml.keep_auditing()
    assert unseen == [0, 0, 30, 30, 30]
