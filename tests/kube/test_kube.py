"""The client and what is built on it, against a real API server."""

import asyncio
import os
import shutil
import signal
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object
from gpuslice.kube import client as client_module
from gpuslice.kube import credentials
from gpuslice.kube.client import connect
from gpuslice.kube.errors import ApiError, Conflict, Expired, NotFound, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import PODS, Kind
from gpuslice.kube.lease import LEASES, Election
from tests.kube.proxy import proxy_to

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

MAPS = Kind("v1", "ConfigMap", "configmaps", Object)
OURS = "test=yes"


@pytest.fixture(scope="module")
def plane(start_plane):
    return start_plane(scheduler=False)


@pytest.fixture
async def client(plane):
    async with connect(plane.kubeconfig) as client:
        yield client


@pytest.fixture(scope="module")
def any_proxy(plane):
    plane.kubectl(
        "create",
        "clusterrolebinding",
        "proxied",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:default",
    )
    with proxy_to(plane, "default", "default") as proxy:
        yield proxy


@pytest.fixture
def proxy(any_proxy):
    any_proxy.mend()
    return any_proxy


def in_turn(*fates):
    """The first writes meet these fates, each a method of `Call`."""
    left = list(fates)
    return lambda call: getattr(call, left.pop(0) if left and call.is_write else "forward")()


@asynccontextmanager
async def running(work):
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(work)
        yield task
        task.cancel()


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.02)


def config_map(name, **data):
    return {"metadata": {"name": name, "labels": {"test": "yes"}}, "data": data}


async def test_each_refusal_has_its_own_type(plane, client, namespace):
    first = await client.create(MAPS, config_map("a"), namespace)
    await client.patch(MAPS, "a", {"data": {"k": "v"}}, namespace)
    with pytest.raises(Conflict):
        await client.patch(
            MAPS, "a", {"metadata": {"resourceVersion": first.metadata.resource_version}}, namespace
        )
    with pytest.raises(Conflict):
        await client.delete(MAPS, "a", namespace, uid="another")
    with pytest.raises(NotFound, match="absent"):
        await client.get(MAPS, "absent", namespace)
    with pytest.raises(ApiError):  # A name is never part of the path's structure.
        await client.get(MAPS, "../configmaps/a", namespace)
    async with connect(plane.kubeconfig_for(namespace, "default")) as nobody:
        with pytest.raises(ApiError, match=f"system:serviceaccount:{namespace}:default") as refusal:
            await nobody.list(MAPS)
    assert refusal.value.status == 403


async def test_a_list_follows_its_pages(client, namespace, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE", 2)
    for name in "abcde":
        await client.create(MAPS, config_map(name), namespace)
    listing = await client.list(MAPS, namespace, labels=OURS)
    assert [item.metadata.name for item in listing.items] == list("abcde")


async def test_an_informer_sees_large_objects_and_never_goes_back_in_time(client, namespace):
    changes = []
    informer = Informer(
        client, MAPS, lambda *change: changes.append(change), namespace=namespace, labels=OURS
    )
    async with running(informer.run()):
        await informer.synced.wait()
        made = await client.create(MAPS, config_map("a", big="x" * 900_000), namespace)
        changed = await client.patch(MAPS, "a", {"data": {"k": "v"}}, namespace)
        informer.observe(changed)
        informer.observe(made)
        assert informer.objects == {changed.key: changed}
        await client.delete(MAPS, "a", namespace)
        await until(lambda: not informer.objects)
        informer.observe(changed)
    assert not informer.objects
    assert changes[-1] == (changed, None)
    assert [new for _, new in changes].count(changed) == 1


async def test_what_changed_while_a_watch_expired_is_found_by_listing(client, namespace):
    gone, replaced = [await client.create(MAPS, config_map(name), namespace) for name in ("gone", "replaced")]
    changes, watch = [], client.watch

    async def expiring(*args, **options):
        client.watch = watch
        for name in ("gone", "replaced"):
            await client.delete(MAPS, name, namespace)
        await client.create(MAPS, config_map("replaced"), namespace)
        raise Expired("too old")
        yield

    client.watch = expiring
    informer = Informer(
        client, MAPS, lambda *change: changes.append(change), namespace=namespace, labels=OURS
    )
    async with running(informer.run()):
        await until(lambda: len(changes) == 5)
    assert changes[2:] == [(gone, None), (replaced, None), (None, informer.objects[replaced.key])]


async def test_an_event_is_written_once_however_often_it_is_said(plane, client, namespace):
    subject = await client.create(MAPS, config_map("subject"), namespace)
    recorder = Recorder(client, "test")
    for _ in range(50):
        recorder.warn(MAPS, subject, "Again", "the same words")
    recorder.warn(MAPS, subject, "Last", "x" * 5000)
    async with running(recorder.run()):
        await until(lambda: "Last" in plane.kubectl("get", "events", "-n", namespace))
    assert [event["reason"] for event in plane.get("events", "-n", namespace)] == ["Again", "Last"]


async def test_a_flush_waits_for_the_event_that_is_being_written(plane, client, namespace, monkeypatch):
    subject = await client.create(MAPS, config_map("subject"), namespace)
    recorder, create, began = Recorder(client, "test"), client.create, asyncio.Event()

    async def noted(*arguments):
        began.set()
        await asyncio.sleep(0)
        return await create(*arguments)

    monkeypatch.setattr(client, "create", noted)
    recorder.warn(MAPS, subject, "Last", "words")
    async with running(recorder.run()):
        await began.wait()
        await recorder.flush()
        assert [event["reason"] for event in plane.get("events", "-n", namespace)] == ["Last"]


async def test_one_candidate_leads_at_a_time_and_hands_over_when_it_stops(client, namespace):
    leading, terms = set(), []

    async def lead(term):
        assert not leading
        leading.add(term)
        terms.append(term)
        try:
            await asyncio.Future()
        finally:
            leading.remove(term)

    def campaign(name):
        return Election(client, namespace, "lease", name, seconds=6).run(lead)

    async with running(campaign("first")) as first:
        await until(lambda: terms)
        async with running(campaign("second")):
            first.cancel()
            await until(lambda: len(terms) == 2)
            lease = await client.get(LEASES, "lease", namespace)
            assert lease.spec.holder_identity.startswith("second_")

            usurp = {"spec": {"holderIdentity": "usurper", "leaseDurationSeconds": 1}}
            await client.patch(LEASES, "lease", usurp, namespace)
            await until(lambda: len(terms) == 3)
    assert terms == [f"{lease.metadata.uid}/{number}" for number in (1, 2, 3)]
    assert not (await client.get(LEASES, "lease", namespace)).spec.holder_identity


async def test_a_429_is_waited_out_for_as_long_as_it_asks_but_not_for_ever(proxy, namespace):
    asked_at = []

    def fault(call):
        asked_at.append(time.monotonic())
        return call.throttle(2) if len(asked_at) == 1 else call.forward()

    async with connect(proxy.kubeconfig) as client:
        proxy.fault = fault
        await client.create(MAPS, config_map("a"), namespace)
        assert asked_at[1] - asked_at[0] >= 2
        proxy.fault = lambda call: call.throttle()
        with pytest.raises(Unavailable, match="429"):
            await client.list(MAPS, namespace)
    assert client.answers == {("POST", 429): 1, ("POST", 201): 1, ("GET", 429): 4}


async def test_a_watch_that_has_gone_silent_is_opened_again(proxy, client, namespace):
    proxy.delay_watch = lambda call: call.stay_silent() if call is proxy.calls[1] else asyncio.sleep(0)
    async with connect(proxy.kubeconfig, watch_seconds=1) as distant:
        informer = Informer(distant, MAPS, namespace=namespace, labels=OURS)
        async with running(informer.run()):
            await informer.synced.wait()
            await client.create(MAPS, config_map("a"), namespace)
            await until(lambda: informer.objects)
    assert [call.is_watch for call in proxy.calls[:3]] == [False, True, True]


async def test_an_eviction_whose_reply_is_lost_counts_as_done(proxy, client, namespace):
    spec = {"containers": [{"name": "main", "image": "none"}]}
    uid = (await client.create(PODS, {"metadata": {"name": "a"}, "spec": spec}, namespace)).metadata.uid
    proxy.fault = in_turn("cut", "lose_reply")
    async with connect(proxy.kubeconfig) as distant:
        await distant.evict("a", namespace, uid=uid)
        with pytest.raises(NotFound):
            await distant.evict("a", namespace, uid=uid)
    assert [call.status for call in proxy.calls] == [None, 201, 404, 404]


async def test_a_leader_keeps_its_term_through_lost_replies_and_a_dead_connection(proxy, namespace):
    terms = []

    async def lead(term):
        terms.append(term)
        await asyncio.Future()

    async def each_once(*fates):
        proxy.fault, before = in_turn(*fates), len(proxy.calls)
        await until(lambda: sum(call.is_write and call.status == 200 for call in proxy.calls[before:]) > 1)

    async with connect(proxy.kubeconfig) as distant:
        proxy.fault = in_turn("lose_reply", "lose_reply")  # It makes the Lease, then takes it.
        async with running(Election(distant, namespace, "lease", "only", seconds=9).run(lead)):
            await until(lambda: terms)
            await each_once("lose_reply")
            await each_once("stay_silent")
    assert len(terms) == 1


async def test_a_leader_that_wakes_from_a_pause_sends_no_write(proxy, namespace):
    refusals = []

    async def lead(term):
        own = distant.writing_as("leader", election.leads)
        time.sleep(1)  # As in a pause, no timer runs.
        try:
            await own.create(MAPS, config_map("late"), namespace)
        except ApiError as error:
            refusals.append(str(error))

    async with connect(proxy.kubeconfig) as distant:
        election = Election(distant, namespace, "lease", "sleepy", seconds=1)
        async with running(election.run(lead)):
            await until(lambda: refusals)
    assert "no longer holds the Lease" in refusals[0]
    assert not any("configmaps" in call.path for call in proxy.calls)


async def test_a_pod_uses_its_service_account_and_the_token_that_kubelet_renews(
    plane, namespace, tmp_path, monkeypatch
):
    shutil.copy(plane.authority.certificate, tmp_path / "ca.crt")
    (tmp_path / "token").write_text("expired")
    monkeypatch.setattr(credentials, "_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.server.rpartition(":")[2])
    async with connect() as client:
        with pytest.raises(ApiError, match="Unauthorized"):
            await client.list(MAPS)
        (tmp_path / "token").write_text(plane.kubectl("create", "token", "default", "-n", namespace))
        with pytest.raises(ApiError, match=f"system:serviceaccount:{namespace}:default"):
            await client.list(MAPS)


async def test_no_connection_outlives_its_client_though_the_server_says_no_goodbye(plane):
    def sockets():
        return {link for fd in Path("/proc/self/fd").iterdir() if "socket:" in (link := os.path.realpath(fd))}

    before, server = sockets(), plane.processes.pid("kube-apiserver")
    try:
        async with connect(plane.kubeconfig) as client, running(Informer(client, MAPS).run()):
            await until(lambda: client.answers["GET", 200] == 2)  # The list, and the watch.
            os.kill(server, signal.SIGSTOP)
            assert sockets() - before
        assert not sockets() - before
    finally:
        os.kill(server, signal.SIGCONT)


async def test_an_informer_outlasts_an_api_server_restart(plane, client, namespace):
    informer = Informer(client, MAPS, namespace=namespace, labels=OURS)
    async with running(informer.run()):
        await informer.synced.wait()
        os.kill(plane.processes.pid("kube-apiserver"), signal.SIGKILL)
        with pytest.raises(Unavailable, match="no answer from the API server"):
            await client.list(MAPS)
        await until(plane.processes.revive)
        async with asyncio.timeout(120):
            while not informer.objects:
                try:
                    await client.create(MAPS, config_map("after"), namespace)
                except ApiError:
                    await asyncio.sleep(0.2)
    assert list(informer.objects) == [f"{namespace}/after"]


@pytest.mark.parametrize("content", [None, "", "{not yaml", "a: list"])
async def test_a_bad_kubeconfig_is_named(tmp_path, content):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    with pytest.raises(BadInput, match=f"cannot use {path}"):
        async with connect(path):
            pass
