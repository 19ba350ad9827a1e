"""The controller's poll of the plugins, which here are servers on loopback."""

import asyncio
from contextlib import AsyncExitStack

import msgspec

from gpuslice.accounting.events import Released
from gpuslice.accounting.sightings import Sightings
from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.usage import NodeUsage, SliceTotals
from gpuslice.controller.usage import poller
from gpuslice.sandbox.processes import free_port

GOOD = msgspec.json.encode(NodeUsage(gpus={}, totals=(SliceTotals(7, measured=5),)))
LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "node"}


def plugin(node, address, namespace="system", component="node"):
    metadata = {"namespace": namespace, "labels": LABELS | {"app.kubernetes.io/component": component}}
    return convert({"metadata": metadata, "spec": {"nodeName": node}, "status": {"podIP": address}}, Pod)


async def polls(answers, pods, times=1, *, replicas=False):
    """`answers` are by address. With None, that server never answers."""

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if (body := answers[writer.get_extra_info("sockname")[0]]) is None:
            await reader.read()
        else:
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
        writer.close()

    port = free_port()
    async with AsyncExitStack() as stack:
        for address in answers:
            await stack.enter_async_context(await asyncio.start_server(answer, address, port))
        asking = poller.Poller(dict(enumerate(pods)), "system", port, lambda: 1)
        readings = [await asking.poll() for _ in range(times)]
        return await asking.ask_replicas() if replicas else readings


async def test_only_a_sound_answer_from_a_plugin_counts(monkeypatch):
    monkeypatch.setattr(poller, "_MAX_ANSWER_BYTES", 1000)
    negative = GOOD.replace(b"[7,5,", b"[7,-5,")
    answers = {
        "127.0.0.1": GOOD,
        "127.0.0.2": b"<html>",
        "127.0.0.3": GOOD + b" " * 1000,
        "127.0.0.4": negative,
    }
    pods = [plugin(f"bad-{n}", f"127.0.0.{n}") for n in (2, 3, 4)]
    pods += [plugin("upgrading", "127.0.0.2"), plugin("upgrading", "127.0.0.1"), plugin("new", "")]
    pods.append(plugin("a-tenants", "127.0.0.1", namespace="team"))
    (readings,) = await polls(answers, pods)
    assert {node: each.slices[7].measured for node, each in readings.totals.items()} == {"upgrading": 5}


async def test_a_node_that_hangs_goes_last_next_time(monkeypatch):
    monkeypatch.setattr(poller, "_AT_ONCE", 1)
    monkeypatch.setattr(poller, "_SECONDS_IN_ALL", 1)
    pods = [plugin("hangs", "127.0.0.2"), plugin("sound", "127.0.0.1")]
    first, second = await polls({"127.0.0.1": GOOD, "127.0.0.2": None}, pods, times=2)
    assert (list(first.totals), list(second.totals)) == ([], ["sound"])


async def test_another_replicas_sightings_are_told_by_our_clock():
    answers = {"127.0.0.1": msgspec.json.encode(Sightings(9001, [Released(9000, 7)])), "127.0.0.2": b"<html>"}
    pods = [plugin("", f"127.0.0.{n}", component="controller") for n in (1, 2)]
    pods.append(plugin("", "127.0.0.1", namespace="team", component="controller"))
    assert await polls(answers, pods, replicas=True) == [[Released(0, 7)], None]
