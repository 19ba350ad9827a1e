"""Builders of the objects that Kueue, the autoscalers and NVIDIA's GPU Operator keep in a cluster."""

import yaml

KUEUE = "kueue.x-k8s.io/v1beta2"
# Each kind's API version, plural and scope.
KINDS = {
    "ClusterQueue": (KUEUE, "clusterqueues", "Cluster"),
    "Workload": (KUEUE, "workloads", "Namespaced"),
    "NodePool": ("karpenter.sh/v1", "nodepools", "Cluster"),
    "ClusterPolicy": ("nvidia.com/v1", "clusterpolicies", "Cluster"),
    "GPUCluster": ("nvidia.com/v1alpha1", "gpuclusters", "Cluster"),
}


def definition(kind):
    api_version, plural, scope = KINDS[kind]
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def custom(kind, name, **spec):
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": {"name": name}, "spec": spec}


def config_map(name, namespace, data):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def kueue_manager(configuration="", namespace="kueue-system"):
    """Returns Kueue's Deployment, with no replicas, and its ConfigMap."""
    labels = {"control-plane": "controller-manager", "app.kubernetes.io/name": "kueue"}
    manager = {
        "name": "manager",
        "image": "registry.k8s.io/kueue/kueue:v0.19.2",
        "args": ["--config=/controller_manager_config.yaml", "--zap-log-level=2"],
    }
    volumes = [
        {"name": "cert", "secret": {"secretName": "kueue-webhook-server-cert"}},
        {"name": "manager-config", "configMap": {"name": "kueue-manager-config"}},
    ]
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [manager], "volumes": volumes}}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "kueue-controller-manager", "namespace": namespace, "labels": labels},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": pod},
    }
    text = f"apiVersion: config.kueue.x-k8s.io/v1beta2\nkind: Configuration\n{configuration}"
    return deployment, config_map("kueue-manager-config", namespace, {"controller_manager_config.yaml": text})


def cluster_queue(*resources):
    flavor = {"name": "default", "resources": [{"name": each, "nominalQuota": 8} for each in resources]}
    return custom(
        "ClusterQueue", "all", resourceGroups=[{"coveredResources": resources, "flavors": [flavor]}]
    )


def workload(name, pod, **conditions):
    """Each condition is given as its status, reason and message."""
    template = {"metadata": {"annotations": pod["metadata"].get("annotations", {})}, "spec": pod["spec"]}
    listed = [
        {"type": kind, "status": status, "reason": reason, "message": message}
        for kind, (status, reason, message) in conditions.items()
    ]
    pod_sets = [{"name": "main", "count": 1, "template": template}]
    return custom("Workload", name, queueName="team", podSets=pod_sets) | {"status": {"conditions": listed}}


def refused(name, pod, message):
    verdicts = {
        "QuotaReserved": ("False", "Misconfigured", message),
        "Requeued": ("False", "Inadmissible", ""),
    }
    return workload(name, pod, **verdicts)


def node_pool(name, labels=None, taints=(), requirements=(), **spec):
    node = {"nodeClassRef": {"name": "default"}, "taints": taints, "requirements": requirements}
    return custom("NodePool", name, template={"metadata": {"labels": labels or {}}, "spec": node}, **spec)


def autoscaler_status():
    status = yaml.safe_dump({"autoscalerStatus": "Running", "clusterWide": {"health": {"status": "Healthy"}}})
    return config_map("cluster-autoscaler-status", "kube-system", {"status": status})
