"""Makes what each operator makes of its manifest, with the names, labels and owners that its source gives.

The fast tests and the end-to-end tests share these. Each returns its objects in the order of their creation.
"""

import hashlib
from pathlib import Path

import yaml

EXAMPLES = Path(__file__).parents[2] / "claims" / "operators"
LWS, JOBSET = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/"
KUBEFLOW, RAY, KUEUE = "training.kubeflow.org/", "ray.io/", "kueue.x-k8s.io/"


def example(name):
    """Returns the example's ResourceClaimTemplate, and then its other objects."""
    return list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))


def prefixed(prefix, **values):
    return {prefix + key.replace("_", "-"): str(value) for key, value in values.items()}


def owner(of):
    meta = of["metadata"]
    uid = meta.get("uid", f"uid-of-{meta['name']}")
    return {
        "apiVersion": of["apiVersion"],
        "kind": of["kind"],
        "name": meta["name"],
        "uid": uid,
        "controller": True,
    }


def marked(template, labels=None, annotations=None, **spec):
    meta = template.get("metadata", {})
    more = {
        "labels": meta.get("labels", {}) | (labels or {}),
        "annotations": meta.get("annotations", {}) | (annotations or {}),
    }
    return template | {"metadata": meta | more, "spec": template["spec"] | spec}


def pod(name, template, parent, labels, annotations=None, **spec):
    made = marked(template, labels, annotations, **spec)
    made["metadata"] |= {"name": name, "ownerReferences": [owner(parent)]}
    return made | {"apiVersion": "v1", "kind": "Pod"}


def job(name, parent, spec):
    uid = hashlib.sha1(str((name, owner(parent), spec)).encode()).hexdigest()
    metadata = {"name": name, "uid": uid, "ownerReferences": [owner(parent)]}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def pods_of(made):
    """Plays Kubernetes' own controllers, for a test that has none."""
    name, spec = made["metadata"]["name"], made["spec"]
    if made["kind"] == "Pod":
        return [made]
    if made["kind"] == "StatefulSet":
        count, key = spec["replicas"], "apps.kubernetes.io/pod-index"
    else:
        count, key = spec.get("parallelism", 1), "batch.kubernetes.io/job-completion-index"
    has_index = made["kind"] == "StatefulSet" or spec.get("completionMode") == "Indexed"
    return [
        pod(f"{name}-{n}", spec["template"], made, {key: str(n)} if has_index else {}) for n in range(count)
    ]


def lws_group(lws, group, revision="r1"):
    """Returns the leader, and then the workers. All leaders share a StatefulSet, and each group has another.

    Those are of a group that no cluster serves, so that no real controller takes the pods over.
    """
    name, spec = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]
    leader = f"{name}-{group}"
    key = hashlib.sha1(leader.encode()).hexdigest()
    labels = prefixed(LWS, name=name, group_index=group, group_key=key, template_revision_hash=revision)
    annotations = prefixed(LWS, size=spec["size"]) | lws["metadata"].get("annotations", {})

    def member(name, template, parent, index, ordinal, **more):
        own = prefixed(LWS, worker_index=index) | {"apps.kubernetes.io/pod-index": str(ordinal)}
        parent = {"apiVersion": "apps.example.com/v1", "kind": "StatefulSet", "metadata": {"name": parent}}
        return pod(name, template, parent, labels | own, annotations | prefixed(LWS, **more))

    workers = spec["workerTemplate"]
    return [
        member(leader, spec.get("leaderTemplate", workers), name, 0, group),
        *(member(f"{leader}-{n}", workers, leader, n, n, leader_name=leader) for n in range(1, spec["size"])),
    ]


def jobset_jobs(jobset, attempt=0):
    name, parts = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    places = [(part, index) for part in parts for index in range(part.get("replicas", 1))]
    common = {"jobset_name": name, "jobset_uid": owner(jobset)["uid"], "restart_attempt": attempt}
    jobs = []
    for place, (part, index) in enumerate(places):
        marks = prefixed(
            JOBSET,
            **common,
            replicatedjob_name=part["name"],
            replicatedjob_replicas=part.get("replicas", 1),
            global_replicas=len(places),
            job_index=index,
            job_global_index=place,
        )
        spec = {"completionMode": "Indexed", "completions": 1, "parallelism": 1} | part["template"]["spec"]
        template = marked(spec["template"], marks, marks | jobset["metadata"].get("annotations", {}))
        jobs.append(job(f"{name}-{part['name']}-{index}", jobset, spec | {"template": template}))
    return jobs


def trainer_jobset(runtime, train_job):
    nodes, spec = runtime["spec"]["mlPolicy"]["numNodes"], runtime["spec"]["template"]["spec"]
    for part in spec["replicatedJobs"]:
        if part["name"] == "node":
            part["template"]["spec"] |= {"completions": nodes, "parallelism": nodes}
    kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    return kind | {"metadata": train_job["metadata"], "spec": spec}


def ray_cluster(ray_job):
    metadata = {"name": f"{ray_job['metadata']['name']}-x7k2p"}
    return ray_job | {"kind": "RayCluster", "metadata": metadata, "spec": ray_job["spec"]["rayClusterSpec"]}


def ray_head(cluster):
    name, template = cluster["metadata"]["name"], cluster["spec"]["headGroupSpec"]["template"]
    containers = template["spec"]["containers"]
    if cluster["spec"].get("enableInTreeAutoscaling"):
        containers = [*containers, containers[0] | {"name": "autoscaler"}]
    labels = prefixed(RAY, cluster=name, node_type="head", group="headgroup", is_ray_node="yes")
    return pod(f"{name}-head", template, cluster, labels, containers=containers)


def ray_replica(cluster, index):
    name, (group,) = cluster["metadata"]["name"], cluster["spec"]["workerGroupSpecs"]
    labels = prefixed(RAY, cluster=name, node_type="worker", group=group["groupName"], is_ray_node="yes")
    labels |= prefixed(RAY, worker_group_replica_index=index)
    stem, hosts = f"{name}-{group['groupName']}-worker-{index}", group.get("numOfHosts", 1)
    if hosts == 1:
        return [pod(stem, group["template"], cluster, labels)]
    labels |= prefixed(RAY, worker_group_replica_name=f"{group['groupName']}-r{index}")
    return [
        pod(f"{stem}-{host}", group["template"], cluster, labels | prefixed(RAY, replica_host_index=host))
        for host in range(hosts)
    ]


def kubeflow_pods(made):
    """Follows the training operator, which makes every kind but the MPIJob of version 2."""
    name = made["metadata"]["name"]
    (roles,) = (value for key, value in made["spec"].items() if key.endswith("ReplicaSpecs"))
    pods = []
    for role, spec in roles.items():
        for index in range(spec["replicas"]):
            labels = prefixed(KUBEFLOW, job_name=name, replica_type=role.lower(), replica_index=index)
            if role == "Master" or ("Master" not in roles and (role, index) == ("Worker", 0)):
                labels |= prefixed(KUBEFLOW, job_role="master")
            waits = made["kind"] == "PyTorchJob" and role == "Worker" and "Master" in roles
            first = spec["template"]["spec"]["containers"][0] | {"name": "init-pytorch", "resources": {}}
            init = [first] * waits
            pods.append(
                pod(f"{name}-{role.lower()}-{index}", spec["template"], made, labels, initContainers=init)
            )
    return pods


def mpi_objects(made):
    """Returns the workers, and then the launcher's Job."""
    name, roles = made["metadata"]["name"], made["spec"]["mpiReplicaSpecs"]
    labels = prefixed(KUBEFLOW, operator_name="mpi-operator", job_name=name)
    workers = [
        pod(
            f"{name}-worker-{n}",
            roles["Worker"]["template"],
            made,
            labels | prefixed(KUBEFLOW, job_role="worker", replica_index=n),
        )
        for n in range(roles["Worker"]["replicas"])
    ]
    launcher = marked(
        roles["Launcher"]["template"],
        labels | prefixed(KUBEFLOW, job_role="launcher"),
        restartPolicy="OnFailure",
    )
    return [*workers, job(f"{name}-launcher", made, {"template": launcher})]


def kueue_marks(group, count, *, fast=False):
    """Returns the metadata that Kueue adds to a StatefulSet's or LeaderWorkerSet's pod, once it exists."""
    annotations = prefixed(KUEUE, pod_group_total_count=count, pod_group_serving="true")
    annotations |= prefixed(KUEUE, pod_group_fast_admission="true") if fast else {}
    return {"labels": prefixed(KUEUE, managed="true", pod_group_name=group), "annotations": annotations}
