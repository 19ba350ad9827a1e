"""Refusals travel from a container to `gpuslice advise`, and a team member acts on them."""

import json
import subprocess
import sys

from e2e.tenant import GIB
from gpuslice.sandbox.processes import wait_for


def test_a_member_with_only_edit_grows_a_slice_that_keeps_being_refused(tenant):
    tenant.kubectl("create", "rolebinding", "edit", "--clusterrole=edit", "--user=ann")
    tenant.kubectl("create", "rolebinding", "view", "--clusterrole=view", "--user=bob")

    def advise(user, *words):
        reach = ["--kubeconfig", tenant.cluster.kubeconfig, "-n", tenant.namespace, "--as", user, "--json"]
        command = [sys.executable, "-m", "gpuslice", "advise", *words, *reach]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    tenant.start("hungry", memory="2Gi", compute=10)
    for _ in range(3):
        assert tenant.allocate("hungry", "3Gi") == ["refused"]
    (row,) = wait_for(lambda: advise("bob")[1], "the refusals to be recorded", 90)
    assert (row["workload"], row["action"], row["memoryRefusals"]) == ("pod/hungry", "grow", 3)
    assert row["advised"]["memoryBytes"] > 3 * GIB and row["freedGpus"] < 0

    status, (row,) = advise("bob", "--apply")
    assert (status, row["resizes"][0]["result"]) == (1, "refused")
    status, (row,) = advise("ann", "po/hungry", "--apply")
    assert (status, row["resizes"][0]["result"]) == (0, "applied")
    assert tenant.allocate("hungry", "3Gi") == ["allocated"]
    assert advise("ann") == (0, [])
