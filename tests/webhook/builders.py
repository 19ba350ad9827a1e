"""Pods with slice annotations, their workloads, and claims for NVIDIA's driver."""

from tests.controller.manifests import device_class, request
from tests.convert.builders import old_pod


def sliced(*containers, name="app", **options):
    """`compute_limit="60"` is the annotation `gpuslice.dev/compute-limit: "60"`."""
    annotations = {f"gpuslice.dev/{key.replace('_', '-')}": value for key, value in options.items()}
    return old_pod(*containers or [{"name": "main", "image": "none"}], name=name, annotations=annotations)


def deployment(pod, replicas=1):
    name = pod["metadata"]["name"]
    metadata = {"labels": {"app": name}, "annotations": pod["metadata"].get("annotations", {})}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
    spec["template"] = {"metadata": metadata, "spec": pod["spec"]}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def nvidia_class():
    return device_class("gpu.nvidia.com", "device.driver == 'gpu.nvidia.com'")


def nvidia_request(selector=None, device_class="gpu.nvidia.com", **more):
    """The selector has NVIDIA for `device.attributes['gpu.nvidia.com']`."""
    selector = selector and selector.replace("NVIDIA.", "device.attributes['gpu.nvidia.com'].")
    return request(device_class=device_class, selector=selector, **more)


def resource_quota(hard, name="gpus", **spec):
    spec["hard"] = {key: str(value) for key, value in hard.items()}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": spec}
