"""`resize` and `rebalance` against objects in memory. e2e/ runs them against a cluster."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec
import pytest

from gpuslice.cli.main import main
from gpuslice.kube import client
from gpuslice.kube.errors import Conflict, NotFound
from gpuslice.kube.kinds import CLAIMS, PODS

GIB = 1 << 30
RESIZE, REBALANCE, REBALANCED = (f"gpuslice.dev/{name}" for name in ("resize", "rebalance", "rebalanced"))
GPU = {"driver": "gpuslice.dev", "pool": "node-a", "device": "gpu-0", "shareID": "share"}
OLD, NEW = {"memory": GIB, "compute": 10}, {"memory": 2 * GIB, "compute": 10}
KUBECONFIG = {
    "current-context": "work",
    "clusters": [{"name": "one", "cluster": {"server": "https://127.0.0.1:1"}}],
    "contexts": [
        {"name": "work", "context": {"cluster": "one", "namespace": "team"}},
        {"name": "plain", "context": {"cluster": "one"}},
    ],
}


class Ran(NamedTuple):
    status: int
    out: str
    err: str


class Cluster:
    """Has the namespace `team`. Each of `steps` is what others do next, while the command watches."""

    def __init__(self):
        self.objects, self.steps, self.conflicts, self.version = {}, [], 0, 1

    def claim(self, name, driver="gpuslice.dev", **annotations):
        allocation = {"devices": {"results": [GPU | {"request": "gpu", "driver": driver}]}}
        self._add(CLAIMS, name, annotations, status={"allocation": allocation})

    def pod(self, name, *claims, phase="Running", **annotations):
        spec = {"nodeName": "node-a", "resourceClaims": [{"name": c, "resourceClaimName": c} for c in claims]}
        self._add(PODS, name, annotations, spec=spec, status={"phase": phase})

    def annotations(self, kind, name):
        return self.objects[kind, "team", name]["metadata"]["annotations"]

    def answer(self, granted, applied=None, figures=NEW):
        def condition(kind, reason, **more):
            status = str(reason in ("Granted", "Resized"))
            return {"type": kind, "status": status, "reason": reason, "message": f"why {reason}", **more}

        def step():
            asked = self.annotations(CLAIMS, "gpu")[RESIZE]
            data = {"kind": "SliceGrant", "asked": asked, "before": OLD, "figures": figures}
            entry = GPU | {
                "data": data | {"generation": int(granted == "Granted")},
                "conditions": [condition("Granted", granted)]
                + ([condition("Applied", applied, observedGeneration=1)] if applied else []),
            }
            self.objects[CLAIMS, "team", "gpu"]["status"]["devices"] = [entry]

        return step

    def _add(self, kind, name, annotations, **parts):
        metadata = {"name": name, "namespace": "team", "uid": name, "annotations": annotations}
        self.objects[kind, "team", name] = {"metadata": metadata, **parts}

    async def get(self, kind, name, namespace):
        if (stored := self.objects.get((kind, namespace, name))) is None:
            raise NotFound(name)
        stored["metadata"]["resourceVersion"] = str(self.version)
        return msgspec.convert(stored, kind.struct)

    async def list(self, kind, namespace, **_):
        names = [key[2] for key in self.objects if key[:2] == (kind, namespace)]
        return client.Listing([await self.get(kind, name, namespace) for name in names], str(self.version))

    async def patch(self, kind, name, body, namespace):
        if self.conflicts:
            self.conflicts -= 1
            raise Conflict(name)
        self.annotations(kind, name).update(body["metadata"]["annotations"])

    async def watch(self, kind, since, namespace, **_):
        while self.steps:
            await asyncio.sleep(0)
            self.steps.pop(0)()
            self.version += 1
            for item in (await self.list(kind, namespace)).items:
                yield client.Change("MODIFIED", str(self.version), item)
        await asyncio.Future()


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.claim("gpu")
    cluster.pod("trainer", "gpu")
    for rank in range(3):
        marks = {"gang": "mesh", "rank-weights": "1,2,3"}
        cluster.pod(f"rank-{rank}", **{f"gpuslice.dev/{key}": value for key, value in marks.items()})
    return cluster


@pytest.fixture
def gpuslice(cluster, tmp_path, monkeypatch, capsys):
    @asynccontextmanager
    async def connect(*_):
        yield cluster

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gpuslice", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capsys.readouterr())

    (tmp_path / "config").write_text(json.dumps(KUBECONFIG))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setattr(client, "connect", connect)
    return run


@pytest.mark.parametrize(
    "target", ["gpu", "claim/gpu", "trainer", "pod/trainer", "trainer --context plain -n team"]
)
def test_the_claim_is_annotated_and_asking_again_is_a_new_question(gpuslice, cluster, target):
    cluster.pod("gpu", "gpu")
    cluster.conflicts = 1
    for attempt in (1, 2):
        assert gpuslice(f"resize {target} --memory 2G --limit 50").status == 0
        assert cluster.annotations(CLAIMS, "gpu") == {RESIZE: f"memory=1908Mi,limit=50,attempt={attempt}"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("resize gpu", "nothing to change"),
        ("resize gpu --memory 12", "less than 1Mi"),
        ("resize gpu --memory 1Gi,compute=5", "not a quantity"),
        ("resize gpu --compute 101", "100"),
        ("resize gpu --compute 50 --limit 20", "below --compute"),
        ("resize gpu --compute 5 --timeout soon", "not a duration"),
        ("resize node/gpu --compute 5", "name a pod, a claim"),
        ("resize pod/gpu twin --compute 5", "write each as KIND/NAME"),
        ("resize pod/trainer pod/gone --compute 5", "has no pod gone"),
        ("resize pod/gpu --compute 5", "has no pod gpu"),
        ("resize gpu --compute 5 --context plain", "namespace default has no pod or claim"),
        ("resize twin --compute 5", "both a pod and a claim"),
        ("resize pair --compute 5", "claim/gpu or claim/twin"),
        ("resize nic --compute 5", "holds no GPU"),
        ("resize rank-0 --compute 5", "holds no GPU"),
        ("rebalance mesh", "either --weights"),
        ("rebalance mesh --auto --weights 1,2,3", "either --weights"),
        ("rebalance mesh --weights 1,0,3", "a number above 0"),
        ("rebalance mesh --weights 1,2", "has 3 ranks, and --weights has 2"),
        ("rebalance grid --auto", "it has even, mesh"),
        ("rebalance even --auto", "has no gpuslice.dev/rank-weights"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(gpuslice, cluster, line, said):
    cluster.claim("twin")
    cluster.claim("nic", driver="nic.example.com")
    cluster.pod("twin", "gpu")
    cluster.pod("pair", "gpu", "twin", "nic", **{"gpuslice.dev/gang": "even"})
    ran = gpuslice(line)
    assert ran.status == 2 and said in ran.err
    assert not any({RESIZE, REBALANCE} & set(cluster.annotations(k, name)) for k, _, name in cluster.objects)


def test_a_request_that_still_waits_is_replaced_and_the_user_is_told(gpuslice, cluster):
    gpuslice("resize gpu --memory 2Gi --compute 20")
    cluster.answer("NoRoom")()
    assert "no longer waits for memory=2Gi:" in gpuslice("resize gpu --compute 30").err
    assert cluster.annotations(CLAIMS, "gpu") == {RESIZE: "compute=30,attempt=2"}
    cluster.answer("Granted", "Resized")()
    assert gpuslice("resize gpu --limit 50").err == ""


def test_waiting_says_why_and_ends_with_the_new_figures(gpuslice, cluster):
    cluster.steps = [
        cluster.answer("OverQuota"),
        cluster.answer("Granted"),
        cluster.answer("Granted", "Resized"),
    ]
    assert gpuslice("resize trainer --memory 2Gi --wait") == (
        0,
        "claim team/gpu has memory 2Gi, compute 10 and no limit on node-a/gpu-0\n",
        "gpuslice: claim team/gpu waits (OverQuota): why OverQuota\n",
    )


@pytest.mark.parametrize(
    ("asked", "answers", "status", "result", "reason", "memory"),
    [
        ("--memory 2Gi --wait", ("Granted", "Resized"), 0, "applied", "", 2 * GIB),
        ("--memory 2Gi --wait", ("Granted", "MemoryInUse"), 1, "refused", "MemoryInUse", GIB),
        ("--memory 2Gi --wait", ("Refused",), 1, "refused", "Refused", GIB),
        ("--memory 2Gi --timeout 0.1", ("NoRoom",), 1, "timeout", "NoRoom", GIB),
        # It has that already, and the node's refusal is of an earlier request.
        ("--memory 1Gi --wait", ("Granted", "MemoryInUse"), 0, "applied", "", GIB),
    ],
)
def test_each_outcome_has_its_status_and_json(
    gpuslice, cluster, asked, answers, status, result, reason, memory
):
    cluster.steps = [cluster.answer(*answers)]
    ran = gpuslice(f"resize gpu --json {asked}")
    told = json.loads(ran.out)
    assert (ran.status, told["result"], told["reason"]) == (status, result, reason)
    assert (
        told["slices"][0]["memory"] == memory and told["asked"] == cluster.annotations(CLAIMS, "gpu")[RESIZE]
    )


def test_waiting_ends_when_someone_else_asks(gpuslice, cluster):
    cluster.steps = [lambda: cluster.annotations(CLAIMS, "gpu").update({RESIZE: "compute=5"})]
    ran = gpuslice("resize gpu --memory 2Gi --wait")
    assert ran.status == 1 and "Replaced" in ran.err


@pytest.mark.parametrize(
    ("flags", "asked", "result", "status"),
    [
        ("--weights 3,2,1", "3,2,1 #8", "applied", 0),
        ("--auto", "auto #8", "following", 0),
        ("--auto", "auto #8", "refused", 1),
    ],
)
def test_rebalancing_takes_the_next_number_and_waits_for_its_own_answer(
    gpuslice, cluster, flags, asked, result, status
):
    def answer(text, result):
        told = {
            "asked": text,
            "result": result,
            "message": "words",
            "compute": [30, 20, 10],
            "cpu": [3, 2, 1],
        }
        return lambda: cluster.annotations(PODS, "rank-1").update({REBALANCED: json.dumps(told)})

    cluster.pod("ended", phase="Failed", **cluster.annotations(PODS, "rank-0"), **{REBALANCE: "1,1,1 #7"})
    cluster.steps = [answer("1,1,1 #7", "refused" if status == 0 else "applied"), answer(asked, result)]
    ran = gpuslice(f"rebalance mesh {flags}")
    assert [cluster.annotations(PODS, name)[REBALANCE] for name in ("rank-0", "rank-2", "ended")] == [
        asked,
        asked,
        "1,1,1 #7",
    ]
    shares = "gang team/mesh: words\ncompute by rank: 30, 20, 10\ncpu by rank: 3m, 2m, 1m\n"
    assert ran == ((1, "", "gpuslice: gang team/mesh: refused: words\n") if status else (0, shares, ""))
