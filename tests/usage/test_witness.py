"""A replica watches claims while it stands by, and only then."""

import asyncio
import json

from msgspec.structs import replace

from gpuslice.controller.usage import witness
from gpuslice.kube.client import Change, Listing


class Claims:
    def __init__(self, listed):
        self.listed, self.changes = listed, asyncio.Queue()
        self.opened, self.closed = asyncio.Semaphore(0), asyncio.Semaphore(0)

    async def list(self, *_, **__):
        return Listing(self.listed, "1")

    async def watch(self, *_, **__):
        self.opened.release()
        try:
            while True:
                yield await self.changes.get()
                self.changes.task_done()
        finally:
            self.closed.release()


def test_it_tells_of_changes_but_not_of_what_it_first_found_and_rests_while_it_leads(rig, monkeypatch):
    monkeypatch.setattr(witness, "_OVERLAP_SECONDS", 0)
    rig.start("p")
    claim, standby = rig.claim("p"), rig.other

    async def play():
        api, listed = Claims([claim]), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(standby.run(api))
            await api.opened.acquire()
            leading = tasks.create_task(standby.rest(listed))
            listed.set()
            await api.closed.acquire()
            leading.cancel()
            await api.opened.acquire()
            gone = replace(claim, metadata=replace(claim.metadata, resource_version="2"))
            api.changes.put_nowait(Change("DELETED", "2", gone))
            await api.changes.join()
            watching.cancel()

    asyncio.run(play())
    assert [each[:2] for each in json.loads(standby.report())["seen"]] == [["Released", rig.now * 1000]]
