"""What relied on the old form is mended or named."""

import pytest

from gpuslice.api.quantity import GIB
from gpuslice.manifests.conversion.cards import Card
from gpuslice.manifests.conversion.pods import Options, convert_pod
from tests.check.samples import as_yaml
from tests.convert.builders import container, limited, old_pod, rewrite, workload

WHOLE, VGPU = container(gpu=4), limited(**{"volcano.sh/vgpu-memory": 1000})
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
KUEUE = {"labels": {"kueue.x-k8s.io/queue-name": "team"}}


def owned_by(kind, **labels):
    return {"ownerReferences": [{"kind": kind}], "labels": labels}


SCHEDULERS = {
    "KAI goes": ("kai-scheduler", WHOLE, {}, False),
    "as does Run:ai": ("runai-scheduler", WHOLE, owned_by("ReplicaSet"), False),
    "but not from one of an operator's pods": ("kai-scheduler", WHOLE, owned_by("PyTorchJob"), True),
    "nor of a JobSet's": (
        "kai-scheduler",
        WHOLE,
        owned_by("Job", **{"jobset.sigs.k8s.io/job-key": "a"}),
        True,
    ),
    "Volcano goes if it was there for a vGPU": ("volcano", VGPU, {}, False),
    "but not from its own group": (
        "volcano",
        VGPU,
        {"annotations": {"scheduling.k8s.io/group-name": "g"}},
        True,
    ),
    "nor if it was chosen for something else": ("volcano", WHOLE, {}, True),
    "any other stays": ("yunikorn", WHOLE, {}, True),
}


@pytest.mark.parametrize(("name", "main", "metadata", "stays"), SCHEDULERS.values(), ids=SCHEDULERS)
def test_another_scheduler_is_dropped_or_named(name, main, metadata, stays):
    result = convert_pod(old_pod(main, schedulerName=name) | {"metadata": metadata}, "app", Options())
    assert ("schedulerName" in result.pod["spec"]) == stays
    assert f"schedulerName: {name} {'stays' if stays else 'is dropped'}" in " ".join(result.notes)


def roles(scheduler, worker):
    members = {"Master": {"name": "cpu"}, "Worker": worker}
    specs = {role: {"template": old_pod(each, schedulerName=scheduler)} for role, each in members.items()}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "spec": {"pytorchReplicaSpecs": specs}}


def test_the_pods_of_one_workload_leave_a_scheduler_together_or_not_at_all():
    assert "kai-scheduler" not in rewrite(roles("kai-scheduler", WHOLE)).text
    assert rewrite(roles("volcano", VGPU)).text.count("schedulerName: volcano") == 2


def test_a_workload_with_no_gpu_keeps_its_scheduler():
    assert rewrite(job := roles("kai-scheduler", {"name": "cpu"})).text == as_yaml(job)


def test_a_volcano_job_is_told_that_it_still_needs_volcano():
    job = {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "spec": {"tasks": [{"template": old_pod(VGPU)}]},
    }
    assert "schedulerName: volcano stays" in rewrite(job).warnings


@pytest.mark.parametrize(
    ("least", "labels"),
    [
        ("3", {"gpuslice.dev/gang-size": "3"}),
        ("2", {"gpuslice.dev/gang-size": "2"}),
        ("9", None),
        ("many", None),
    ],
)
def test_kais_gang_becomes_ours_or_is_named(least, labels):
    annotations = {"annotations": {"kai.scheduler/batch-min-member": least}}
    new = rewrite(workload("Job", old_pod(WHOLE), "batch/v1", annotations, parallelism=5, completions=3))
    assert new.objects[1]["spec"]["template"].get("metadata", {}).get("labels") == labels
    assert ("batch-min-member" in new.text, "batch-min-member" in new.warnings) == (not labels, True)


@pytest.mark.parametrize(
    ("mark", "words"),
    [
        ("kai.scheduler/queue", "GPUQueue"),
        ("runai/queue", "GPUQueue"),
        ("scheduling.volcano.sh/queue-name", "GPUQueue"),
        ("pod-group-name", "gang-size"),
        ("kueue.x-k8s.io/queue-name", "deviceClassMappings"),
    ],
)
def test_a_queue_or_a_gang_is_named_on_the_pod_or_on_its_owner(mark, words):
    on_pod = workload("Deployment", old_pod(WHOLE, annotations={mark: "a"}))
    for manifest in (on_pod, workload("Deployment", old_pod(WHOLE), metadata={"labels": {mark: "a"}})):
        (warning,) = rewrite(manifest).warnings.splitlines()
        assert (mark in warning, words in warning) == (True, True)


def test_kueue_is_not_given_a_claim_that_it_refuses():
    pod, cards = old_pod(container(gpumem_percentage=50)), [Card("", 24 * GIB), Card("", 80 * GIB)]
    for manifest in (workload("Job", pod, "batch/v1", KUEUE), pod | {"metadata": KUEUE}):
        assert ["Kueue refuses" in each for each in rewrite(manifest, cards=cards).left] == [True]
        assert rewrite(manifest, cards=cards[:1]).left == []


@pytest.mark.parametrize(
    ("pod", "tolerations"),
    [
        (old_pod(WHOLE), [TOLERATION]),
        (old_pod(WHOLE, tolerations=[{"key": "spot"}]), [{"key": "spot"}, TOLERATION]),
        (old_pod(WHOLE, tolerations=[{"key": "nvidia.com/gpu"}]), [{"key": "nvidia.com/gpu"}]),
        (old_pod(WHOLE, tolerations=[{"operator": "Exists"}]), [{"operator": "Exists"}]),
        (old_pod(VGPU), None),
    ],
)
def test_a_pod_keeps_the_toleration_that_the_resources_name_gave_it(pod, tolerations):
    assert rewrite(pod).objects[1]["spec"].get("tolerations") == tolerations


def test_a_patch_does_not_come_to_replace_its_bases_tolerations():
    new = rewrite(workload("Deployment", old_pod({"name": "main", "resources": WHOLE["resources"]})))
    assert ("tolerations" in new.text, "tolerates the taint" in new.warnings) == (False, True)


@pytest.mark.parametrize(
    ("kind", "policy", "causes"),
    [
        ("ClusterTrainingRuntime", {"torch": {}}, ["cluster-wide", "Trainer"]),
        ("ClusterTrainingRuntime", {}, ["cluster-wide"]),
        ("TrainingRuntime", {"torch": {"numProcPerNode": "auto"}}, ["Trainer"]),
        ("TrainingRuntime", {"mpi": {"numProcPerNode": 1}}, ["Trainer"]),
        ("TrainingRuntime", {"torch": {"numProcPerNode": 4}}, []),
    ],
)
def test_what_would_break_with_claims_in_it_is_left_to_the_namespace(kind, policy, causes):
    runtime = workload(kind, old_pod(WHOLE), "trainer.kubeflow.org/v1alpha1", mlPolicy=policy)
    new = rewrite(runtime)
    assert [each for each in ("cluster-wide", "Trainer") if each in " ".join(new.left)] == causes
    assert (new.objects == [runtime], len(new.left)) == (bool(causes), bool(causes))
