"""Usage on a real control plane, with the chart's own roles, and hollow nodes that measure nothing."""

import asyncio
import json
import time

import pytest

from gpuslice.accounting.pages import HOUR, Figures, Page, Series
from gpuslice.accounting.retention import floor
from gpuslice.api.core import Namespace
from gpuslice.api.decode import convert
from gpuslice.controller.usage.archive import Archive
from gpuslice.kube.client import connect
from gpuslice.sandbox.chart import CONTROLLER, NAMESPACE
from gpuslice.sandbox.cluster import CommandFailed
from tests.cli.running import gpuslice
from tests.controller.manifests import gpu_queue, pod, request, template

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]


@pytest.fixture(scope="module")
def values():
    return {"usage.interval": "1s", "usage.prices": {"L4": 3600}}


def member_of(tenant, role):
    tenant.kubectl("create", "serviceaccount", role)
    account = f"--serviceaccount={tenant.namespace}:{role}"
    tenant.kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
    return tenant.plane.kubeconfig_for(tenant.namespace, role)


def rows(kubeconfig, *words):
    ran = gpuslice("usage", "--json", "--kubeconfig", kubeconfig, *words)
    return {row["name"]: row for row in ran.json} if ran.status == 0 else {}


def test_a_team_sees_its_own_usage_and_queue_and_can_change_neither(
    plane, add_hollow_nodes, tenant, new_tenant
):
    add_hollow_nodes(gpus="2xL4")
    other = new_tenant("other")
    plane.apply(gpu_queue("ours", tenant, guarantee=0.25), gpu_queue("theirs", other))
    for each in (tenant, other):
        each.apply(template("half", request(memory="1Gi", compute=50)), pod("p", "half"))
    viewer, admin = member_of(tenant, "view"), member_of(tenant, "admin")

    def held_for_two_seconds():
        found = rows(viewer, "-n", tenant.namespace)
        return found.get("ours", {}).get("heldGpuHours", 0) > 1 / 3600 and found

    (row,) = tenant.until(held_for_two_seconds, "the team's usage").values()
    assert row["borrowedGpuHours"] == pytest.approx(row["heldGpuHours"] / 2, rel=0.01)
    assert row["cost"] == pytest.approx(row["heldGpuHours"] * 3600, rel=0.01) and row["waitedSeconds"] > 0
    assert (row["usedGpuHours"], row["unknownGpuHours"]) == (None, row["heldGpuHours"])
    status = tenant.get("gpuusage", "gpuslice")["status"]
    assert [(each["name"], each["used"], each["borrowed"]) for each in status["queues"]] == [
        ("ours", 0.5, 0.25)
    ]
    assert [each["product"] for each in status["slices"]] == ["NVIDIA L4"]
    assert "theirs" not in json.dumps(status)

    for words in (["-A"], ["-n", other.namespace]):
        ran = gpuslice("usage", "--kubeconfig", viewer, *words)
        assert (ran.status, ran.out) == (1, "") and "you may not read" in ran.err
    for words in (["delete"], ["patch", "--type=merge", '--patch={"status": null}']):
        with pytest.raises(CommandFailed, match="forbidden"):
            tenant.kubectl(f"--kubeconfig={admin}", words[0], "gpuusage", "gpuslice", *words[1:])

    tenant.clear_out()
    tenant.until(lambda: not tenant.get("gpuusage", "gpuslice")["status"]["slices"], "the slice to go")
    table = gpuslice("usage", "-A", "--kubeconfig", plane.kubeconfig).out
    assert {line.split()[0] for line in table.splitlines()} == {"QUEUE", "ours", "theirs", "total"}


async def test_the_api_server_takes_the_archive_and_finds_its_records_by_time(plane, tenant):
    now = int(time.time() * 1000)
    namespace = convert({"metadata": {"creationTimestamp": "2000-01-01T00:00:00Z"}}, Namespace)
    async with connect(plane.kubeconfig_for(NAMESPACE, CONTROLLER)) as client:
        archive = Archive(client, {tenant.namespace: namespace})
        for hours in (24 * 500, 24 * 50, 24 * 3, 3, 2):
            start, series = (
                floor(now, HOUR) - hours * HOUR,
                Series("q", tenant.namespace, f"job/{hours}", "L4"),
            )
            page = Page(period="hour", start=start, through=start + HOUR).with_rows({series: Figures(HOUR)})
            await archive.add([page])
        await archive.tidy(now)
    assert len(tenant.get("gpuusagerecords")) <= 6
    viewer = member_of(tenant, "view")
    words = "--by=workload", "-n", tenant.namespace
    for kubeconfig in (viewer, plane.kubeconfig):
        for span, hours in (
            ("--since=999d", [1200, 72, 3, 2]),
            ("--since=7d", [72, 3, 2]),
            ("--until=2d", [72]),
        ):
            found = await asyncio.to_thread(rows, kubeconfig, span, *words)
            assert set(found) == {f"job/{each}" for each in hours}
