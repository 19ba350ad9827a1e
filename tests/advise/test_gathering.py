"""What is read for advice, and which workload a name stands for."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from gpuslice.api.errors import BadInput
from gpuslice.commands.advise.facts import Facts
from gpuslice.commands.advise.gathering import gather, workloads_named
from gpuslice.commands.advise.judging import advise
from gpuslice.commands.targets.arguments import read_targets
from gpuslice.kube.errors import ApiError
from tests.advise.test_judging import NOW, Team, job
from tests.usage.rig import DAY, GIB, Rig


def test_a_user_who_may_not_list_pods_gets_advice_from_days_and_hours_that_count_once(monkeypatch):
    rig = Rig(monkeypatch)
    rig.busy["p"], rig.memory["p"] = 5, GIB // 2
    rig.start("p", compute=80)
    rig.run(9 * DAY, every=DAY)
    listed = rig.api.list

    async def without_pods(kind, *args, **options):
        if kind.plural == "pods":
            raise ApiError("forbidden", 403)
        return await listed(kind, *args, **options)

    rig.api.list = without_pods
    facts = asyncio.run(gather(rig.api, "", int(rig.began - DAY) * 1000, int(rig.now) * 1000))
    assert {page.period for page in facts.pages} == {"hour", "day"}
    assert sum(each.held for page in facts.pages for each in page.figures) == 0.8 * 9 * DAY * 1000
    report = advise(facts)
    assert [str(row.advised) for row in report.rows] == ["1Gi, 10%"] and not report.changes
    assert "may not list the pods" in report.notes[-1]


def named(word):
    team = job(20, 30).used(5, 25)
    facts = Facts("team", NOW, team.pages, team.pods, team.claims)
    return asyncio.run(workloads_named(None, facts, *read_targets([word])))


@pytest.mark.parametrize("word", ["w", "job/w", "Job/w"])
def test_a_workload_is_named_with_or_without_its_kind(word):
    assert named(word) == {("team", "job/w")}


@pytest.mark.parametrize(("word", "told"), [("pod/p0", "recorded under job/w"), ("pod/w", "has held no GPU")])
def test_a_name_that_is_no_workload_never_stands_for_more_than_it_says(word, told):
    with pytest.raises(BadInput, match=told):
        named(word)


@pytest.mark.parametrize("word", ["deploy/web", "deployments/web", "deployment.apps/web", "web"])
def test_a_deployment_is_named_as_kubectl_names_it(word):
    async def discover(method, path, **_):
        names = {"resource": "deployments", "singularResource": "deployment", "shortNames": ["deploy"]}
        kind = names | {"responseKind": {"kind": "Deployment"}, "scope": "Namespaced", "verbs": ["list"]}
        apps = {"metadata": {"name": "apps"}, "versions": [{"version": "v1", "resources": [kind]}]}
        return json.dumps({"items": [apps] * (path == "/apis")}).encode()

    owner = {"kind": "ReplicaSet", "name": "web-5d8f", "uid": "w", "controller": True}
    team = Team().runs(20, 30, meta={"ownerReferences": [owner], "labels": {"pod-template-hash": "5d8f"}})
    team.name = "deployment/web"
    facts = Facts("team", NOW, team.used(5, 25).pages, team.pods, team.claims)
    only = asyncio.run(workloads_named(SimpleNamespace(request=discover), facts, *read_targets([word])))
    (row,) = advise(facts, only=only).rows
    assert (row.workload, row.slices, str(row.advised)) == ("deployment/web", 1, "6Gi, 30%")
