"""Workloads named as to kubectl, by team members who have only `edit` or `view`, on a real control plane."""

import asyncio
import json
from contextlib import ExitStack
from functools import partial

import pytest

from gpuslice.api.names import RESIZE
from gpuslice.commands.top.cluster_watch import ClusterWatch
from gpuslice.kube.client import connect
from gpuslice.kube.clock import timestamp
from gpuslice.sandbox.chart import local_controller
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from tests.cli.running import completions, gpuslice
from tests.controller.manifests import Tenant, gpu_queue, job, pod, request, template

pytestmark = pytest.mark.cluster

# Every name of the other team has this in it.
RIVAL = "rival"
GIB = 1 << 30


def deployment(name, claim_template, replicas, kind="Deployment"):
    made = {"metadata": {"labels": {"app": name}}, "spec": pod(name, claim_template)["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": made}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def definition(group, kind, *short_names):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": kind, "plural": f"{kind.lower()}s", "shortNames": short_names}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
    }


def make(team, manifest, owner=None):
    """Creates the object as its owner's operator would, and returns it."""
    if owner:
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
        manifest["metadata"]["ownerReferences"] = [
            reference | {key: owner["metadata"][key] for key in ("name", "uid")}
        ]
    return json.loads(
        team.kubectl("create", "--validate=false", "-o=json", "-f-", stdin=json.dumps(manifest))
    )


def custom(group, kind, name, **parts):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": name}, **parts}


@pytest.fixture(scope="module")
def admin(plane):
    return partial(gpuslice, "--kubeconfig", plane.kubeconfig)


@pytest.fixture(scope="module")
def controller(plane):
    with ExitStack() as stack:
        stack.enter_context(local_controller(plane, values={"usage.interval": "1s"}))
        yield stack


@pytest.fixture(scope="module")
def team(plane, controller, admin):
    """Two teams share one GPU, on which three of ours run, while three more wait. A third has no queue."""
    team, rival, loose = (Tenant(plane, name) for name in ("ours", RIVAL, "loose"))
    with hollow_nodes(plane, Hollow(gpus="1xA100"), delete=False):
        plane.apply(
            definition("leaderworkerset.x-k8s.io", "LeaderWorkerSet", "lws"),
            definition("batch.volcano.sh", "Job", "vcjob"),
            definition("kueue.x-k8s.io", "Workload"),
        )
        for each in (team, rival, loose):
            plane.create_namespace(each.namespace)
            each.apply(
                template("tenth", request(memory="4Gi", compute=10)),
                template("huge", request(memory="500Gi")),
            )
        loose.apply(pod("stray", "tenth"))
        loose.running(1)
        team.before_any_queue = loose.until(
            lambda: (ran := admin("queues")) and "0.1" in ran.out and ran, "its use"
        )
        plane.apply(
            gpu_queue("ours", team, guarantee=0.2, limit=0.9),
            gpu_queue(f"{RIVAL}-queue", rival, guarantee=0.5),
        )
        for user, role in (("ann", "edit"), ("vic", "view")):
            team.kubectl("create", "rolebinding", user, f"--clusterrole={role}", f"--user={user}")
        rival.apply(pod(f"{RIVAL}-runs", "tenth"), pod(f"{RIVAL}-waits", "huge"))
        team.apply(deployment("web", "tenth", 3), job("train", pod("", "huge"), 3))
        team.running(3)
        rival.running(1)

        def settled():
            rows = admin("-n", "ours", "--as", "vic", "queues", "--json")
            return (
                rows.out
                and [(q["used"], q["waiting"]) for q in rows.json["queues"] or ()] == [(0.3, 3)]
                and ({each["reason"] for each in rows.json["waiting"]} == {"TooLarge"})
            )

        team.until(settled, "the team's figures")
        yield team


@pytest.fixture(scope="module")
def ann(admin, team):
    return partial(admin, "-n", "ours", "--as", "ann")


@pytest.mark.parametrize("user", ["ann", "vic"])
def test_a_team_member_sees_their_own_queue_and_slices_and_nothing_of_another_team(admin, team, user):
    member = partial(admin, "-n", "ours", "--as", user)
    queues = member("queues")
    assert (queues.status, queues.err) == (0, "")
    assert queues.out.splitlines()[1].split() == ["ours", "0.2", "0.9", "1", "0.3", "0.1", "3"]
    assert {each["queue"] for each in member("queues", "ours", "--json").json["waiting"]} == {"ours"}

    (node,) = member("top", "--json").json["nodes"]
    (gpu,) = node["gpus"]
    assert [each["memory"]["guaranteed"] for each in gpu["slices"]] == [4 * GIB] * 3
    assert "A100" in gpu["product"] and (gpu["otherSlices"], gpu["memory"]["guaranteed"]) == (0, None)
    assert "12 guaranteed" in member("top").out

    why = member("why", "deploy/web")
    assert "ours, in GPUs: guarantee 0.2, limit 0.9, used 0.3, borrowed 0.1" in why.out and "A100" in why.out

    asked = [["queues"], ["top"], ["why"], ["why", "job/train"], ["why", "deploy/web"], ["why", "runs"]]
    said = [member(*words, *more) for words in asked for more in ([], ["--json"], ["-A"])]
    assert [ran for ran in said if RIVAL in ran.out + ran.err or "stray" in ran.out + ran.err] == []
    for words in (["queues"], ["top"], ["why"], ["queues", f"{RIVAL}-queue"]):
        assert member(*words, "-n", RIVAL)[:2] == (1, "")
    assert member("queues", f"{RIVAL}-queue").status == 2


def test_work_in_no_queue_has_a_row_even_if_there_is_no_queue_at_all(admin, team):
    assert team.before_any_queue.out.splitlines()[1].split() == ["<none>", "0", "-", "1", "0.1", "-", "0"]
    ran = admin("queues")
    assert ran.out.splitlines()[3].split() == ["<none>", "0", "-", "1", "0.1", "0.1", "0"]
    assert "no GPUQueue selects loose" in ran.err
    report = admin("queues", "--json").json
    assert [each["name"] for each in report["queues"]] == ["ours", f"{RIVAL}-queue"]
    assert report["unqueued"] == {"used": 0.1, "waiting": 0, "namespaces": ["loose"]}
    assert "<none>" not in admin("queues", "ours").out


@pytest.mark.parametrize(
    "words",
    ["deploy/web", "deployment web", "Deployments.apps/web", "deployments.v1.apps/web", "deploy.app web"],
)
def test_any_of_kubectls_names_for_a_kind_finds_its_pods(ann, words):
    ran = ann("why", *words.split(), "--json")
    assert [(each["owner"], each["reason"]) for each in ran.json] == [("deployment/web", "Running")] * 3
    assert ran.status == 0


def test_pods_with_one_answer_get_it_once(ann):
    status, out, _ = ann("why", "job/train")
    print(out)
    assert (status, out.splitlines()[0]) == (1, "job ours/train has 3 pods: 3 waiting.")
    assert out.count("(waiting, TooLarge)") == 1 and "Same for  2 more pods: train-1-" in out


def test_a_mistake_is_offered_the_right_name(plane, admin, ann):
    assert "did you mean deploy?" in ann("why", "deplyo/web").err
    assert ann("top", "job/trian") == (
        2,
        "",
        "gpuslice: there is no Job trian in namespace ours: did you mean train?\n",
    )
    assert "did you mean deployment/web?" in ann("why", "web").err
    assert "did you mean job/train?" in ann("why", "train").err
    assert admin("why", "deploy/web", "-A").status == 0
    assert completions("--kubeconfig", plane.kubeconfig, "-n", "ours", "why", "job/t") == ["job/train", ":4"]


def test_top_shows_only_a_workloads_slices(admin, ann):
    def slices(ran):
        return [
            (len(gpu["slices"]), gpu["otherSlices"]) for node in ran.json["nodes"] for gpu in node["gpus"]
        ]

    assert slices(admin("top", "-A", "deploy", "web", "--json")) == [(3, 2)]
    assert slices(admin("top", "-n", "loose", "pod/stray", "node/hollow-*", "--json")) == [(1, 4)]
    assert slices(admin("top", "-A", "nowhere", "hollow-0", "--json")) == [(5, 0)]
    assert "job/train holds no GPU now" in ann("top", "job/train").err


def test_a_deployment_whose_pods_a_resource_quota_refuses_says_so(plane, admin, team):
    full = Tenant(plane, "full")
    plane.create_namespace("full")
    full.kubectl("create", "quota", "none", "--hard=pods=0")
    full.until(lambda: full.get("quota", "none")["status"], "the quota's status")
    full.apply(deployment("web", "tenth", 1), job("train", pod("", "tenth"), 1))
    for target in ("deploy/web", "job/train"):
        ran = full.until(
            lambda t=target: (ran := admin("why", "-n", "full", t)) and "quota: none" in ran.out and ran, "it"
        )
        assert (ran.status, "(waiting, FailedCreate)" in ran.out) == (1, True)
    assert "has no pod with a claim now" in admin("resize", "-n", "full", "job/train", "--compute=5").err


def test_a_job_that_kueue_holds_gives_kueues_cause_and_is_not_taken_for_volcanos(admin, team):
    held = make(team, job("held", pod("", "tenth"), 1, suspend=True))
    status = {
        "conditions": [
            {"type": "QuotaReserved", "status": "False", "message": "LocalQueue lab doesn't exist"}
        ]
    }
    make(team, custom("kueue.x-k8s.io", "Workload", "job-held-1", status=status), held)
    make(team, custom("batch.volcano.sh", "Job", "held"))
    (answer,) = admin("why", "-n", "ours", "job/held", "--json").json
    assert (answer["pod"], answer["reason"], answer["message"]) == (
        "",
        "HeldByKueue",
        "LocalQueue lab doesn't exist",
    )
    (answer,) = admin("why", "-n", "ours", "vcjob/held", "--json").json
    assert (answer["owner"], answer["reason"]) == ("job.batch.volcano.sh/held", "NoPods")


def test_an_operators_pods_are_found_through_pods_and_sets_without_the_right_to_read_its_kind(
    admin, ann, team
):
    """A LeaderWorkerSet owns its leaders' StatefulSet, and each leader owns that of its workers."""
    top = make(team, custom("leaderworkerset.x-k8s.io", "LeaderWorkerSet", "llm"))
    make(team, deployment("llm", "huge", 1, "StatefulSet"), top)
    (leader,) = team.until(lambda: team.get("pods", labelSelector="app=llm"), "the leader")
    make(team, deployment("llm-0", "huge", 1, "StatefulSet"), leader | {"apiVersion": "v1", "kind": "Pod"})
    team.until(lambda: team.get("pods", labelSelector="app=llm-0"), "the worker")
    for user in (partial(admin, "-n", "ours"), ann):
        assert [each["pod"] for each in user("why", "lws/llm", "--json").json] == ["llm-0", "llm-0-0"]
    assert [each["pod"] for each in ann("why", "sts/llm", "--json").json] == ["llm-0"]
    assert "you may not get leaderworkersets" in ann("why", "lws/other").err


def test_resize_changes_every_pod_of_a_workload_and_says_what_later_pods_get(admin, ann, team):
    def asked():
        return {
            c["metadata"]["name"].partition("-")[0]
            for c in team.get("resourceclaims")
            if RESIZE in c["metadata"]["annotations"]
        }

    refused = admin("-n", "ours", "--as", "vic", "resize", "deploy/web", "--compute=15")
    assert refused.status == 1 and "ask for the role `edit` in namespace ours" in refused.err
    assert (ann("resize", "deploy/web", "job/gone", "--compute=15").status, asked()) == (2, set())
    refused = ann("resize", "deploy/web", "--memory=500Gi", "--wait", "--json")
    assert (refused.status, [each["result"] for each in refused.json]) == (1, ["refused"] * 3)
    status, out, err = ann("resize", "deploy/web", "--compute=15")
    assert (status, asked()) == (0, {"web"})
    assert out.startswith("each of 3 claims (ours/web-") and out.endswith(": asked for compute=15\n")
    assert "later gets the old size: to change that, name another ResourceClaimTemplate than tenth" in err


async def test_a_live_top_follows_a_workloads_new_pods(plane, team):
    async with connect(plane.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        watch = ClusterWatch(client, "gpuslice-system", "ours")
        await watch.open(["deploy/web"])
        following = tasks.create_task(watch.follow())
        await asyncio.to_thread(team.kubectl, "scale", "deploy/web", "--replicas=4")
        async with asyncio.timeout(45):
            while len(watch.nodes()[0].gpus[0].slices) < 4:
                await watch.measure()
                await asyncio.sleep(0.05)
        following.cancel()


def test_a_team_sees_the_use_that_was_published_only_while_it_is_recent(controller, ann, team):
    """Hollow nodes measure nothing, so this writes the use in place of the controller, which it stops."""

    def publish(**status):
        team.kubectl("patch", "gpuusage", "gpuslice", "--type=merge", "-p", json.dumps({"status": status}))

    def used():
        in_top = ann("top", "deploy/web", "--json").json["nodes"][0]["gpus"][0]["slices"]
        in_why = (device for each in ann("why", "deploy/web", "--json").json for device in each["devices"])
        return (
            {(each["memory"]["used"], each["compute"]["used"]) for each in in_top},
            {(each["memoryUsed"], each["computeUsed"]) for each in in_why},
        )

    def slices():
        return team.get("gpuusage", "gpuslice")["status"].get("slices") or ()

    team.until(lambda: len(slices()) == 4, "all four slices to be published")
    controller.close()
    publish(updated=timestamp(), slices=[each | {"use": {"memory": GIB, "compute": 7}} for each in slices()])
    assert used() == ({(GIB, 7)},) * 2
    assert "it uses memory 1024Mi, compute 7" in ann("why", "deploy/web").out
    publish(updated="2020-01-01T00:00:00Z")
    assert used() == ({(None, None)},) * 2
    assert "the controller has published none of late" in ann("top").err
