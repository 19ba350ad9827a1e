"""GPUQueues, reclaim and preemption, against a real control plane."""

import pytest

from gpuslice.sandbox.cluster import CommandFailed
from gpuslice.sandbox.hollow_pods import STUCK
from tests.controller.manifests import claim, gpu_queue, labelled, pod, priority_class, request, template

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]

WHOLE = template("whole", request())


@pytest.fixture(scope="module")
def values():
    return {"controller.reclaim": {"minRunTime": "0s", "budgetDeadline": "6s", "exitTimeout": "4s"}}


@pytest.fixture
def rival(plane, new_tenant):
    """Gives a second tenant, and deletes the queues when it goes."""
    yield new_tenant("rival")
    plane.kubectl("delete", "gpuqueues", "--all")


def install(tenant, *queues):
    """Creates the queues, and returns once the controller has applied them."""
    tenant.plane.apply(*queues)
    tenant.until(
        lambda: all("status" in each for each in tenant.plane.get("gpuqueues")), "the queues' status"
    )


def budget(tenant, may_lose):
    spec = {"selector": {}, "minAvailable": len(tenant.nodes()) - may_lose}
    tenant.apply(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "few"}, "spec": spec}
    )
    tenant.until(lambda: tenant.get("pdb", "few")["status"]["currentHealthy"], "the budget's status")


def test_a_queue_is_charged_for_what_was_given_held_to_its_limit_and_shows_it(
    tenant, rival, add_hollow_nodes
):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=0.5, limit=1), gpu_queue("blue", rival, parent="gone"))
    tenant.apply(template("big", request(memory="1Gi", compute=40)), *(pod(name, "big") for name in "abc"))
    tenant.apply(labelled(pod("thief", "big"), queue="blue"), labelled(pod("vague", "big"), runtime="soon"))

    (last,) = set("abc") - set(tenant.all_bound(2))
    assert "GPUQueue red uses 0.8 of its limit of 1 GPUs" in tenant.event(last, "OverQuota")
    assert tenant.verdict(last)["reason"] == "SchedulingGated", "more nodes would not help"
    assert "not for namespace" in tenant.event("thief", "InvalidQueue")
    assert "not a duration" in tenant.event("vague", "InvalidLabel")

    def row(name):
        return tenant.plane.kubectl("get", "gpuqueue", name, "--no-headers").split()[1:-1]

    tenant.until(lambda: row("red") == ["0.5", "1", "1", "0.8", "0.3", "1", "True"], "the columns")
    assert row("blue")[-1] == "False"
    tenant.plane.apply(gpu_queue("red", tenant, limit=2))
    tenant.bound(last)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"guarantee": 2, "limit": 1.5}, "guarantee is above the limit"),
        ({"models": [{"name": "L4", "guarantee": 2.5, "limit": 1}]}, "guarantee is above the limit"),
        ({"parent": "bad"}, "its own parent"),
        ({"guarantee": -1}, "spec.guarantee"),
        ({"weight": 0}, "spec.weight"),
        ({"minRunTime": "soon"}, "spec.minRunTime.*not a duration"),
        ({"maxRunTime": "1 day"}, "spec.maxRunTime.*not a duration.*or never"),
        ({"maxRunTime": "0h0.0m"}, "would end every pod"),
        ({"idle": {"after": "30min", "action": "warn"}}, "spec.idle.after.*not a duration.*30m"),
        ({"idle": {"after": "0s", "action": "warn"}}, "every slice would be idle"),
        ({"idle": {"after": "1m", "action": "suspend", "turn": "5"}}, "spec.idle.turn.*not a duration"),
        ({"reclaim": {"action": "suspend", "evictAfter": "1H"}}, "spec.reclaim.evictAfter.*not a duration"),
    ],
)
def test_the_api_server_refuses_a_queue_that_makes_no_sense(plane, spec, said):
    with pytest.raises(CommandFailed, match=said):
        plane.apply(gpu_queue("bad", **spec))


def test_an_owner_reclaims_a_whole_gang_and_leaves_the_rest(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(prefix="pair", gpus="2xA100")
    add_hollow_nodes(prefix="lone", gpus="1xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=2), gpu_queue("blue", rival))
    rival.apply(WHOLE, *(labelled(pod(name, "whole"), gang="g", gang_size=2) for name in ("g-0", "g-1")))
    rival.all_bound(2)
    rival.apply(pod("single", "whole"), pod("next", "whole"))
    (spared,) = set(rival.all_bound(3)) - {"g-0", "g-1"}

    tenant.apply(template("two", request(count=2)), pod("owner", "two"))
    assert tenant.bound("owner") == "pair-0"
    assert list(rival.nodes()) == [spared]
    assert "GPUQueue red" in rival.event("g-1", "Reclaimed")


def test_batch_goes_before_production_and_borrowers_end_up_level(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="4xA100")
    tenant.plane.apply(priority_class("production", 1000))
    install(tenant, gpu_queue("red", tenant, guarantee=1), gpu_queue("blue", rival, guarantee=1))
    rival.apply(WHOLE, pod("batch-0", "whole"), pod("batch-1", "whole"))
    rival.running(2)
    rival.apply(*(pod(f"api-{n}", "whole", priorityClassName="production") for n in range(2)))
    rival.running(4)

    tenant.apply(WHOLE, pod("owned", "whole"), pod("borrowed", "whole"), pod("too-many", "whole"))
    tenant.all_bound(2)
    assert sorted(rival.nodes()) == ["api-0", "api-1"]
    rival.until(lambda: rival.get("events", fieldSelector="reason=FairSharing"), "the event")


def test_a_budget_that_spares_one_of_two_saves_both_until_the_deadline(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=2))
    rival.apply(WHOLE, pod("a", "whole"), pod("b", "whole"))
    rival.running(2)
    budget(rival, may_lose=1)

    tenant.apply(template("two", request(count=2)), pod("owner", "two"))
    assert f"PodDisruptionBudget {rival.namespace}/few" in tenant.event("owner", "EvictionBlocked")
    tenant.bound("owner")
    (blocked,) = tenant.get("events", fieldSelector="reason=EvictionBlocked")
    evictions = rival.until(
        lambda: len(found := rival.get("events", fieldSelector="reason=Reclaimed")) == 2 and found,
        "events",
    )
    assert all(each["firstTimestamp"] > blocked["firstTimestamp"] for each in evictions)


def test_a_victim_that_will_not_die_is_given_up_on(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=1))
    rival.apply(WHOLE, pod("older", "whole"))
    rival.running(1)
    stubborn = labelled(pod("stubborn", "whole"), annotations={STUCK: "true"})
    rival.apply(stubborn)
    rival.running(2)

    tenant.apply(WHOLE, pod("owner", "whole"))
    tenant.bound("owner")
    (left,) = rival.get("pods")
    assert left["metadata"]["name"] == "stubborn" and left["metadata"]["deletionTimestamp"]


def test_pods_that_share_a_claim_evict_once_and_a_victims_successor_does_not_keep_its_claim(
    tenant, rival, add_hollow_nodes
):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, gpu_queue("red", tenant, guarantee=2))
    rival.apply(WHOLE, pod("spared", "whole"))
    rival.running(1)
    slow = labelled(pod("slow", claims=["named"]), annotations={STUCK: "true"})
    rival.apply(claim("named", request()), slow)
    rival.running(2)

    tenant.apply(claim("shared", request()), *(pod(name, claims=["shared"]) for name in "ab"))
    rival.event("slow", "Reclaimed")
    rival.apply(pod("successor", claims=["named"]))
    rival.told("successor", "being freed")
    rival.kubectl("annotate", "pod", "slow", f"{STUCK}-")
    tenant.all_bound(2)
    assert list(rival.nodes()) == ["spared"]


def test_a_late_member_is_held_to_the_limit_of_its_gangs_queue(tenant, rival, add_hollow_nodes):
    add_hollow_nodes(gpus="2xA100")
    install(tenant, *(gpu_queue(name, tenant, limit=1) for name in ("red", "blue")))
    tenant.apply(WHOLE, labelled(pod("first", "whole"), gang="g", gang_size=1, queue="red"))
    tenant.bound("first")
    tenant.apply(labelled(pod("late", "whole"), gang="g", gang_size=1, queue="blue"))
    assert "GPUQueue red" in tenant.event("late", "OverQuota")


def test_priority_takes_cpu_from_a_pod_without_a_gpu_unless_it_may_never_preempt(tenant, add_hollow_nodes):
    add_hollow_nodes(gpus="1xL4", cpu="4")
    tenant.plane.apply(priority_class("high", 10), priority_class("polite", 5, preemptionPolicy="Never"))
    tenant.apply(pod("plain", cpu=3))
    tenant.bound("plain")
    tenant.apply(WHOLE, pod("polite", "whole", cpu=3, priorityClassName="polite"))
    tenant.event("polite", "NoFit")
    assert list(tenant.nodes()) == ["plain"]

    tenant.apply(pod("high", "whole", cpu=3, priorityClassName="high"))
    tenant.bound("high")
    assert "high, which has a higher priority" in tenant.event("plain", "Preempted")
    assert list(tenant.nodes()) == ["high"]
