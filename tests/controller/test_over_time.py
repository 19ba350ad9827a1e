"""Past use, budgets and maxRunTime on a real control plane, with the chart's own roles."""

import os
import signal

import pytest

from gpuslice.sandbox.chart import CONTROLLER
from gpuslice.sandbox.cluster import CommandFailed
from tests.cli.running import gpuslice
from tests.controller.manifests import gpu_queue, pod, request, template
from tests.controller.test_usage import member_of, rows

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]

WHOLE = template("whole", request())


@pytest.fixture(scope="module")
def values():
    return {"usage.interval": "1s", "controller.pastUse.halfLife": "1m"}


def test_a_team_sees_its_budget_spent_which_outlasts_its_queue_and_the_leader(
    plane, controller, add_hollow_nodes, tenant, new_tenant
):
    add_hollow_nodes(gpus="8xL4")
    red = gpu_queue("red", tenant, budget={"gpuHours": 0.005, "period": "month"})
    plane.apply(red, gpu_queue("theirs", new_tenant("other")))
    tenant.until(lambda: "status" in plane.get("gpuqueue", "red"), "the queue's status")
    tenant.apply(template("all", request(count=8)), WHOLE, pod("first", "all"))
    viewer = member_of(tenant, "view")
    words = "--kubeconfig", viewer, "-n", tenant.namespace

    def seen():
        return next(iter(gpuslice("queues", "--json", *words).json["queues"]), {})

    tenant.until(lambda: (seen().get("budget") or {}).get("exhausted"), "the budget to be spent")
    tenant.until(lambda: "BudgetSpent" in plane.kubectl("get", "events", "-n", "default"), "the event")
    tenant.clear_out()
    plane.kubectl("delete", "gpuqueue", "red")
    plane.apply(red)
    os.kill(controller.pid(CONTROLLER), signal.SIGTERM)
    tenant.until(controller.revive, "another leader")
    tenant.apply(WHOLE, pod("second", "whole"))
    assert "has spent its budget of 0.005 GPU hours" in tenant.event("second", "OverBudget")
    tenant.until(lambda: seen()["standing"]["reason"] == "OverBudget", "the standing")
    own, held = seen(), rows(viewer, "-n", tenant.namespace)["red"]["heldGpuHours"]
    assert own["budget"]["spentGpuHours"] == pytest.approx(held, abs=0.006)
    assert own["standing"]["pastBorrowed"] > 0
    table = gpuslice("queues", *words).out
    assert "the budget is spent" in table and own["budget"]["renews"] in table and "theirs" not in table
    why = gpuslice("why", "second", "--json", *words).out
    assert "OverBudget" in why and own["budget"]["renews"] in why

    plane.kubectl("patch", "gpuqueue", "red", "--type=merge", '--patch={"spec": {"budget": null}}')
    tenant.bound("second")
    tenant.until(lambda: "budget" not in plane.get("gpuqueue", "red")["status"], "the status to lose it")
    plane.kubectl("delete", "gpuqueues", "--all")


def test_a_max_run_time_warns_and_then_fails_batch_work_and_evicts_a_replica(plane, add_hollow_nodes, tenant):
    add_hollow_nodes(gpus="2xL4")
    with pytest.raises(CommandFailed, match="would end every pod"):
        plane.apply(gpu_queue("short", tenant, maxRunTime="0s"))
    plane.apply(gpu_queue("short", tenant, maxRunTime="3s"))
    replica = {
        "metadata": {"labels": {"app": "web"}},
        "spec": pod("web", "whole")["spec"] | {"restartPolicy": "Always"},
    }
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": replica}
    web = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}
    tenant.apply(WHOLE, pod("batch", "whole"), web)
    (first,) = set(tenant.all_bound(2)) - {"batch"}
    for name in ("batch", first):
        assert "it will be ended at" in tenant.event(name, "MaxRunTimeNear")
        assert "GPUQueue short has a maxRunTime of 3s" in tenant.event(name, "MaxRunTimeExceeded")
    assert tenant.get("pod", "batch")["spec"]["activeDeadlineSeconds"] == 1
    tenant.until(lambda: first not in tenant.nodes(), "the replica to go")
    tenant.kubectl("delete", "deployment", "web")
    plane.kubectl("delete", "gpuqueues", "--all")
