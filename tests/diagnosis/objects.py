"""Builders of the typed objects that a diagnosis reads."""

from msgspec.structs import replace

from gpuslice.api import health
from gpuslice.api.decode import convert
from gpuslice.api.grant import APPLIED, SUSPENSION_GRANTED, Grant, GrantStatus, SliceSize, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import Activity, Cause, Suspension
from gpuslice.commands.diagnosis.objects import Event, Node, Pod
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox.hollow import as_discovered

SUSPENDED_AT = 1_800_000_000


def gpu_slice(node="a", gpus="2xL4", out=(), state="sick", reason="Xid"):
    """The GPUs that are `out` have been withdrawn."""
    whole = resource_slice(node, as_discovered(gpus, node))
    outages = [
        health.Outage(
            gpu=name, uuid=name, devices={name: 1}, state=state, reason=reason, message="reset it", since=""
        )
        for name in out
    ]
    annotations = health.annotation(outages) | {health.NEEDS_READY_POD: "true"}
    devices = tuple(each for each in whole.spec.devices if each.name not in out)
    return replace(
        whole,
        metadata=replace(whole.metadata, annotations=annotations),
        spec=replace(whole.spec, devices=devices),
    )


def node(name="a", kubelet="v1.36.0", labels=None, **allocatable):
    status = {
        "allocatable": {"cpu": "8", "pods": "10"} | allocatable,
        "nodeInfo": {"kubeletVersion": kubelet},
    }
    return convert({"metadata": {"name": name, "labels": labels or {}}, "status": status}, Node)


def plugin_pod(node_name="a", ready=True, **status):
    labels = dict(each.split("=") for each in health.PLUGIN_SELECTOR.split(","))
    return convert(
        {
            "metadata": {"name": f"plugin-{node_name}", "namespace": "gpuslice-system", "labels": labels},
            "spec": {"nodeName": node_name},
            "status": {"conditions": [{"type": "Ready", "status": str(ready)}], **status},
        },
        Pod,
    )


def event(reason, message, by="gpuslice-controller", on="p"):
    plain = {
        "reason": reason,
        "message": message,
        "source": {"component": by},
        "involvedObject": {"name": on},
    }
    return convert(plain | {"type": "Warning"}, Event)


def grant_status(cause=None, *, before=None, answer=None, said=None, grant=None, **activity):
    """A grant to suspend for `cause`, or to run. The node's reason is `answer`, the controller's `said`."""

    def condition(kind, reason):
        status = str(reason in ("Granted", "Suspended", "Resumed"))
        return Condition(
            type=kind, status=status, reason=reason, message=f"why {reason}", observed_generation=1
        )

    size = SliceSize(memory=20 << 30, compute=10)
    made = Grant(
        generation=int(bool(cause or before)),
        figures=size,
        before=size,
        suspension=cause and Suspension(cause=Cause(cause), since=SUSPENDED_AT),
        suspension_before=before and Suspension(cause=Cause(before), since=SUSPENDED_AT),
        activity=Activity(**activity),
        **grant or {},
    )
    reasons = {APPLIED: answer, SUSPENSION_GRANTED: said}
    return GrantStatus(grant=made, conditions=tuple(condition(*each) for each in reasons.items() if each[1]))


def suspended(cause="Idle", **more):
    return grant_status(cause, answer="Suspended", suspended=True, **more)


def with_grant(claim, status):
    entries = device_statuses(claim, [(each, status) for each in claim.status.allocation.devices.results])
    return replace(claim, status=replace(claim.status, devices=tuple(entries)))
