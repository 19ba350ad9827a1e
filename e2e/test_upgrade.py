"""The chart's pods are replaced, and nodes come and go by their label, while tenants work."""

import itertools
import json

from e2e.tenant import held_to, workload
from gpuslice.api.names import ENABLED
from gpuslice.sandbox import chart, manifests
from gpuslice.sandbox.processes import wait_for


def our_pods(cluster, *selectors):
    return {
        pod["metadata"]["name"] for pod in cluster.get("pods", "--namespace", chart.NAMESPACE, *selectors)
    }


def upgrade(cluster, **values):
    flags = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    release = (chart.RELEASE, chart.chart_directory(), "--namespace", chart.NAMESPACE)
    cluster.helm("upgrade", *release, "--reuse-values", *flags)


def test_helm_upgrade_under_load_loses_nothing(cluster, tenant, nodes):
    tenant.start(
        "steady", workload("busy", "--memory=2Gi"), memory="4Gi", compute=10, config={"computeLimit": 30}
    )
    tenant.output("steady", until="progress")
    node, gpu = tenant.gpu_of("steady")
    tenant.apply(manifests.template("small", "1Gi", 1))
    old = our_pods(cluster)
    slices = {each["metadata"]["uid"] for each in cluster.get("resourceslices")}

    # A toleration of a taint that nothing has replaces every pod and changes nothing, so it can stay.
    values = json.loads(
        cluster.helm("get", "values", chart.RELEASE, "-n", chart.NAMESPACE, "--all", "-ojson")
    )
    mark = {"key": tenant.namespace, "operator": "Exists"}
    marked = {f"{part}.tolerations": [*values[part]["tolerations"], mark] for part in ("node", "controller")}
    upgrade(cluster, **marked, **{"node.maxSurge": "100%"})

    numbers = itertools.count()

    def churn():
        """A pod on each node starts, and ends. True if the old pods had gone before."""
        replaced = old.isdisjoint(our_pods(cluster))
        # Kubernetes keeps one timer for minReadySeconds, so a surge of several can stall until a change.
        again = ("daemonset/gpuslice-node", f"looked-at={next(numbers)}", "--overwrite")
        cluster.kubectl("annotate", *again, "--namespace", chart.NAMESPACE)
        pods = [manifests.pod(f"pod-{next(numbers)}", ["small"], ["sleep", "infinity"]) for _ in nodes.names]
        for pod, name in zip(pods, nodes.names, strict=True):
            pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
        tenant.apply(*pods)
        names = [pod["metadata"]["name"] for pod in pods]
        tenant.wait_until_ready(*names)
        tenant.kubectl("delete", "pods", *names, "--wait=false")
        return replaced

    try:
        wait_for(churn, "every pod of the chart to be replaced", timeout=240, pause=0)
    finally:  # pytest shows it if the test failed.
        print(cluster.kubectl("get", "daemonsets,pods,events", "--namespace", chart.NAMESPACE, "-owide"))
    chart.wait_until_serving(cluster, nodes.names)
    wait_for(lambda: len(tenant.get("resourceclaims")) == 1, "the claims of the pods that have ended to go")

    assert tenant.get("events", "--field-selector=reason=FailedPrepareDynamicResources") == []
    assert {each["metadata"]["uid"] for each in cluster.get("resourceslices")} == slices
    assert tenant.running() == {"steady"}
    assert tenant.allocate("steady", "2Gi", "512Mi") == ["refused", "allocated"]
    assert nodes.uses(node, 2)[gpu]["steady"].time == held_to(30)
    reports = [each["percent"] for each in tenant.output("steady", "progress") if each["event"] == "progress"]
    assert max(reports) < 50


def test_a_node_leaves_by_its_label_with_no_pod_left_suspended_and_comes_back(cluster, tenant, nodes):
    node = nodes.names[-1]
    tenant.start_held("held", node)
    bursts = tenant.bursts("held")
    here = ("--selector=app.kubernetes.io/component=node", f"--field-selector=spec.nodeName={node}")
    cluster.kubectl("label", "node", node, f"{ENABLED}=false")
    try:
        wait_for(lambda: not our_pods(cluster, *here), "the node's pod to go")
        # Kubelet would take another 30 s to delete the slice.
        assert {name for name, _ in manifests.gpus(cluster)} == set(nodes.names) - {node}
        tenant.wait_for_burst("held", after=bursts)
    finally:
        cluster.kubectl("label", "node", node, f"{ENABLED}-")
        chart.wait_until_serving(cluster, nodes.names)
