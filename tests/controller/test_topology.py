"""Topology levels, from the chart's list to the bound pods, against a real control plane."""

import json
import subprocess
import sys

import pytest

from gpuslice.sandbox.chart import local_controller
from tests.controller.manifests import labelled, pod, request, template

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

VALUES = {"controller.gangs": {"topologyLabel": ["example.com/block", "example.com/rack"]}}


def member(number, level="example.com/rack"):
    made = labelled(pod(f"g-{number}", "whole"), gang="g", gang_size=3)
    made["metadata"]["annotations"] = {"gpuslice.dev/required-topology": level}
    return made


def test_a_gang_waits_for_a_rack_and_its_later_members_stay_there_under_a_new_leader(
    plane, tenant, add_hollow_nodes
):
    def why(name):
        command = ["why", name, "--json", "-n", tenant.namespace, "--kubeconfig", plane.kubeconfig]
        ran = subprocess.run([sys.executable, "-m", "gpuslice", *command], capture_output=True, check=False)
        return json.loads(ran.stdout)["reason"]

    for name, block, rack in (("a", "1", "r1"), ("b", "1", "r2"), ("c", "2", "r1")):
        labels = {"example.com/block": block, "example.com/rack": rack}
        add_hollow_nodes(prefix=name, gpus="2xL4", labels=labels)
    with local_controller(plane, values=VALUES):
        tenant.apply(template("whole", request()), member(0), member(1), member(2, "example.com/block"))
        assert "give them all the same" in tenant.event("g-0", "InvalidTopology")
        tenant.apply(member(2))
        assert "more than 2 of its 3 members" in tenant.event("g-0", "NoDomainLargeEnough")
        assert why("g-0") == "NoDomainLargeEnough"

        plane.kubectl("label", "--overwrite", "node", "b-0", "example.com/rack=r1")
        assert set(tenant.all_bound(3).values()) == {"a-0", "b-0"}
        tenant.apply(pod("other", "whole", nodeSelector={"example.com/block": "1"}))
        tenant.running(4)

    with local_controller(plane, values=VALUES):
        tenant.apply(member(3))
        tenant.told("g-3", "must stay within example.com/block=1,example.com/rack=r1")
        assert why("g-3") == "NoDomainHasRoom"
        tenant.kubectl("delete", "pod", "other")
        assert tenant.bound("g-3") in ("a-0", "b-0")
