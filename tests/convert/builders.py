"""Pods that know nothing of DRA, and a way to convert them."""

from typing import NamedTuple

import yaml

from gpuslice.commands.convert.texts import convert_text
from gpuslice.manifests.conversion.pods import Options
from tests.check.samples import as_yaml


class Rewritten(NamedTuple):
    text: str
    objects: list
    warnings: str
    left: list


def container(name="main", *, section="limits", sidecar=False, env=None, **amounts):
    """`gpumem_percentage=50` is `nvidia.com/gpumem-percentage: 50`."""
    written = {f"nvidia.com/{key.replace('_', '-')}": value for key, value in amounts.items()}
    made = {"name": name, "image": "none", "resources": {section: written}}
    made |= {"env": [{"name": key, "value": value} for key, value in env.items()]} if env else {}
    return made | ({"restartPolicy": "Always"} if sidecar else {})


def old_pod(*containers, name="app", init=(), annotations=None, **spec):
    metadata = {"name": name} | ({"annotations": annotations} if annotations else {})
    spec |= {"containers": list(containers)} | ({"initContainers": list(init)} if init else {})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def limited(name="main", **limits):
    """Returns a container with resources of any project."""
    return {"name": name, "image": "none", "resources": {"limits": limits}}


def workload(kind, pod, api_version="apps/v1", metadata=None, **spec):
    of_pod = {key: value for key, value in pod["metadata"].items() if key != "name"}
    member = ({"metadata": of_pod} if of_pod else {}) | {"spec": pod["spec"]}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": "app"} | (metadata or {}),
        "spec": spec | {"template": member},
    }


def rewrite(*objects, **options):
    """Converts a file of these objects, and returns its objects, its warnings and what was left."""
    text = "---\n".join(each if isinstance(each, str) else as_yaml(each) for each in objects)
    result = convert_text(text, "file", Options(**options))
    again = convert_text(result.text, "file", Options(**options))
    left = [line for each in result.findings for line in each.left]
    assert (again.text, [line for each in again.findings for line in each.left]) == (result.text, left)
    warnings = [line for each in result.findings for line in each.warnings]
    return Rewritten(result.text, list(yaml.safe_load_all(result.text)), "\n".join(warnings), left)
