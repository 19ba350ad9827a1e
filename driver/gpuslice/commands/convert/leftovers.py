"""Finds whatever still looks like a GPU request in an object, so that none is passed over in silence.

It goes by spelling, since it must work on kinds that it has never met, and on manifests inside text.
"""

import re
from collections.abc import Iterator
from typing import Any

from gpuslice.api.names import CONVERT, DRIVER
from gpuslice.commands.convert.paths import Path, spell
from gpuslice.manifests.conversion import fractions
from gpuslice.manifests.conversion.extended_resources import PRIORITY, SECTIONS, is_converted, mapping

_LABEL_THE_NAMESPACE = f"label the namespace {CONVERT}=true"
_BY_HAND = "write its claim by hand"

_QUOTA = re.compile(r"\w*(Quota|Queue)|LimitRange|Cohort")
# These describe GPUs, or what may be asked of them.
_DESCRIPTIONS = ("CustomResourceDefinition", "Node", "ResourceSlice", "Event")
# Their keys may be spelt like a resource, as the node label nvidia.com/mig-1g.10gb.count is.
_LABELS = ("labels", "matchLabels", "nodeSelector", "nodeLabels", "selector")
_SKIPPED = (
    *("tolerations", "taints", "affinity", "matchExpressions", "rayStartParams", "managedFields"),
    "kubectl.kubernetes.io/last-applied-configuration",
)

_OTHER_MAKERS = re.compile(r"(amd|intel|hygon|mthreads|metax-tech|iluvatar)\.(com|ai)\b", re.IGNORECASE)
_GPU_RESOURCE = re.compile(r"gpu|vcuda|^nvidia\.com/", re.IGNORECASE)
_NETWORK = re.compile(
    r"rdma|roce|sriov|hostdev|mlnx|nics?(?![a-z])|net|(?<![a-z])(ib|cx|bf|vf)(?![a-z])", re.IGNORECASE
)
# An operator's own field, such as gpus, numGpus, gpuLimit or spark.executor.resource.gpu.amount.
_GPU_FIELD = re.compile(
    r"(.*\.|num|n|number_?of|requests?|limits?)?[-_]?gpus?[-_.]?"
    r"(count|devices|num|number|amount|limit|request|mem|memory|fraction|per_?(node|worker|replica)|\w+request)?",
    re.IGNORECASE,
)
_AMOUNT_FIELDS = ("count", "number", "quantity", "value", "request", "limit", "quota")
_POSITIVE = re.compile(r"(?=[0.]*[1-9])[0-9.]+[A-Za-z]{0,3}")
_DRA_NAME = r"(?<![\w.-])(?:vfio\.)?(?:gpu|mig)\.nvidia\.com(?![\w-])"
_RESOURCE_NAME = (
    r"nvidia\\{0,2}\.com(?:/|~1)(?:v?gpu(?:\.shared|mem|mem-percentage|cores)?|mig-[0-9][\w.]{0,20}?gb(?:\.me|\.shared)?)"
    r"|volcano\.sh/v?gpu-(?:number|memory|memory-percentage|cores)|aliyun\.com/gpu-mem|koordinator\.sh/gpu"
)
_NAMED = re.compile(
    rf"{_DRA_NAME}|^gpu\.(?:amd|intel)\.com$|(?:^|(?<=/limits/)|(?<=/requests/))(?:{_RESOURCE_NAME})$"
)
# A name with an amount after it, or with a placeholder for one. A taint or a label has a word there.
_IN_TEXT = re.compile(
    rf"{_DRA_NAME}|(?:{_RESOURCE_NAME}|(?<![\w./-])gpu-(?:fraction|memory))"
    r"""(?=[\\"'\]]{0,4} {0,4}[:=] {0,4}[\\"']{0,4}(?:[0.]{0,4}[1-9]|[{$%<]))"""
    r"|(?<=/limits/)nvidia\.com~1[\w.-]{1,40}"
)


def leftovers(item: dict[str, Any], kind: str, settled: list[Path]) -> Iterator[str]:
    """Yields each place that asks for a GPU in an old way, with what to do. It skips the `settled` places."""
    if kind in _DESCRIPTIONS or str(item.get("apiVersion")).startswith(f"{DRIVER}/"):
        return
    places = list(_places(item, (), set(settled)))
    # Where there are claims, a field such as `gpus` only tells the program how many it has.
    has_claims = any(path[-1:] == ("resourceClaims",) for path, _ in places)
    is_custom = "." in str(item.get("apiVersion")).partition("/")[0] or not kind
    for path, value in places:
        if isinstance(value, str):
            if found := _NAMED.search(value[:300]) or _IN_TEXT.search(value):
                yield _in_text(found[0], path, value, kind)
        elif isinstance(value, dict) and path and str(path[-1]).lower().endswith("annotations"):
            asked = [*fractions.asked_in(value), *(name for name in value if is_converted(name))]
            for name in asked[:1]:
                fix = f"put it on a pod template, or if it reaches the pods, {_LABEL_THE_NAMESPACE}"
                fix = "it sets nothing, so write it under a container's limits" if is_converted(name) else fix
                yield f"the annotation {name[:120]} stays in {spell(path)}: {fix}"
        elif isinstance(value, dict):
            if names := _resources(value, path, kind):
                yield f"{names[0][:80]} stays in {spell(path)}: {_fix(names[0], kind)}"
            elif is_custom and not has_claims and (names := _fields(value)):
                fix = f"if it gives pods nvidia.com/gpu, {_LABEL_THE_NAMESPACE}"
                fix = _fix("", kind) if _QUOTA.fullmatch(kind) else fix
                yield f"{names[0][:80]} stays in {spell(path)}: {fix}"


def _places(value: Any, path: Path, settled: set[Path]) -> Iterator[tuple[Path, Any]]:
    if path in settled or path == ("status",) or (path and path[-1] in (*_LABELS, *_SKIPPED)):
        return
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*path, key), settled)


def _resources(value: dict[str, Any], path: Path, kind: str) -> list[str]:
    """Returns the keys that are GPU resources, those that would be converted first."""
    names = []
    is_amounts = bool(path) and path[-1] in (*SECTIONS, "hard")
    for key, amount in value.items():
        name = key.removeprefix("requests.").removeprefix("limits.")
        # A quota of zero forbids something.
        if (
            amount is None
            or isinstance(amount, dict | list)
            or (amount in (0, "0") and kind != "ResourceQuota")
        ):
            continue
        is_likely = is_amounts or ("/" in name and _POSITIVE.fullmatch(str(amount)))
        is_ours = name.startswith((f"{DRIVER}/", f"{DRIVER}.")) or name == PRIORITY
        is_gpu = _GPU_RESOURCE.search(name) and not _NETWORK.search(name.rpartition("/")[2])
        if is_converted(name) or re.match(_DRA_NAME, name) or (is_likely and is_gpu and not is_ours):
            names.append(name)
    return sorted(names, key=lambda name: not is_converted(name))


def _fields(value: dict[str, Any]) -> list[str]:
    return [
        key
        for key, amount in value.items()
        if _GPU_FIELD.fullmatch(key[:100])
        and any(_POSITIVE.fullmatch(str(each)[:40]) for each in _amounts(amount, mapping(value, key)))
    ]


def _amounts(value: Any, fields: dict[str, Any]) -> list[Any]:
    if any(_NAMED.search(each[:300]) for each in fields.values() if isinstance(each, str)):
        return []  # The resource's name is reported.
    return [fields.get(each) for each in _AMOUNT_FIELDS] if fields else [value]


def _fix(name: str, kind: str) -> str:
    if _OTHER_MAKERS.search(name):
        return "gpuslice serves only NVIDIA's GPUs, so keep that maker's plugin"
    if _QUOTA.fullmatch(kind):
        return "it does not count claims on gpuslice's classes, so set a GPUQueue's limit"
    if is_converted(name):
        return f"that is not a container of a pod template, so {_LABEL_THE_NAMESPACE}"
    return f"it is no resource that can be converted, so correct its name, or {_BY_HAND}"


def _in_text(name: str, path: Path, text: str, kind: str) -> str:
    where = spell(path) if text == name else f"the text under {spell(path)}"
    if _QUOTA.fullmatch(kind) or _OTHER_MAKERS.search(name):
        fix = _fix(name, kind)
    elif name.startswith("vfio."):
        fix = "gpuslice cannot pass a GPU to a virtual machine"
    elif re.match(_DRA_NAME, name):
        fix = f"that is not a claim on NVIDIA's own classes, so rewrite it for {DRIVER} by hand"
    else:
        fix = f"that is not a container of a pod template, so {_LABEL_THE_NAMESPACE}"
    return f"{name} stays in {where}: {fix}"
