"""Helm turns the controller off, removes the chart, and installs it again as it was."""

import subprocess

from e2e.tenant import IDLE
from gpuslice.api.names import GANG, GANG_SIZE, GATE
from gpuslice.sandbox import chart, manifests
from gpuslice.sandbox.chart import NAMESPACE, RELEASE

GUARDS = "validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingwebhookconfigurations"


def test_nodes_enforce_without_the_controller_and_an_uninstall_leaves_nothing_in_the_way(
    cluster, tenant, nodes, tmp_path
):
    (values := tmp_path / "values.yaml").write_text(
        cluster.helm("get", "values", RELEASE, "-n", NAMESPACE, "-oyaml")
    )
    release = (RELEASE, chart.chart_directory(), "--namespace", NAMESPACE, "--values", values)
    waits = manifests.pod("waits", ["slice"], IDLE)
    waits["metadata"]["labels"] = {GANG: "incomplete", GANG_SIZE: "2"}
    tenant.apply(manifests.template("slice", "2Gi", 25), waits)
    assert tenant.get("pod", "waits")["spec"]["schedulingGates"] == [{"name": GATE}]
    tenant.start_held("held", nodes.names[0])
    bursts = tenant.bursts("held")

    try:
        cluster.helm("upgrade", *release, "--set=controller.enabled=false")
        tenant.wait_until_ready("waits")
        tenant.wait_for_burst("held", after=bursts)
        assert tenant.allocate("waits", "3Gi", "1Gi") == ["refused", "allocated"]

        gated = manifests.pod("gated", [], IDLE)
        gated["spec"]["schedulingGates"] = [{"name": GATE}]
        tenant.apply(gated)
        helm = [cluster.programs / "helm", "--kubeconfig", cluster.kubeconfig, "--namespace", NAMESPACE]
        # Helm prints a hook's log on standard error. Its own variables could name another cluster.
        alone = {"HOME": str(tmp_path)}
        done = subprocess.run([*helm, "uninstall", RELEASE], capture_output=True, text=True, env=alone)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert "WARNING" in done.stderr and f"{tenant.namespace}/waits" in done.stderr
        assert "schedulingGates" not in tenant.get("pod", "gated")["spec"]
        left = cluster.get(f"{GUARDS},clusterroles", "--selector=app.kubernetes.io/name=gpuslice")
        assert left + cluster.get("resourceslices") == []
    finally:
        cluster.helm("upgrade", "--install", *release)
        chart.wait_until_serving(cluster, nodes.names)
    assert tenant.allocate("waits", "3Gi", "1Gi") == ["refused", "allocated"], "the new plugin took it over"
