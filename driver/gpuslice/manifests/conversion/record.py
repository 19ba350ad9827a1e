"""Records a converted pod's GPU requests in an annotation, from which the leader creates its templates."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.names import CONVERTED
from gpuslice.manifests.conversion.gpu_request import GpuRequest, template_name
from gpuslice.manifests.conversion.pods import MOST_CLAIMS

OWNER = "gpuslice"
"""The prefix of the templates' names. Pods with equal requests share a template."""

_MOST, _LONGEST = 3, 300


class _Record(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Literal[1]
    requests: Annotated[list[GpuRequest], msgspec.Meta(max_length=MOST_CLAIMS)] = msgspec.field(name="asks")
    enlarged: Annotated[
        list[Annotated[str, msgspec.Meta(max_length=_LONGEST)]], msgspec.Meta(max_length=_MOST)
    ] = []


def write_record(requests: Iterable[GpuRequest], enlarged: Sequence[str] = ()) -> str:
    """Returns the annotation. `enlarged` is kept for an event, as no one reads a ReplicaSet's warnings."""
    notes = [each[:_LONGEST] for each in enlarged[:_MOST]]
    return msgspec.json.encode(_Record(1, list(requests), notes)).decode()


def read_record(pod: Pod) -> dict[str, GpuRequest]:
    """Returns the requests of the templates that the pod names, by template.

    Raises `BadInput`, since the pod's owner can edit the record.
    """
    named = {each.resource_claim_template_name for each in pod.spec.resource_claims}
    requests = _decode(pod).requests
    return {name: request for request in requests if (name := template_name(OWNER, request)) in named}


def read_enlarged(pod: Pod) -> list[str]:
    """Returns why the pod got a whole GPU where it asked for less. Raises `BadInput`."""
    return _decode(pod).enlarged


def _decode(pod: Pod) -> _Record:
    try:
        return msgspec.json.decode(pod.metadata.annotations.get(CONVERTED, ""), type=_Record)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = str(error)[:120]
        raise BadInput(f"its annotation {CONVERTED} cannot be read ({cause}): create the pod again") from None
