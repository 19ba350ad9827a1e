"""Checks the controller and the DeviceClasses."""

from collections.abc import AsyncIterator

from gpuslice.api.chart import CONTROLLER, FENCE
from gpuslice.api.gates import is_gated
from gpuslice.api.names import CONVERT, MANAGED
from gpuslice.commands.diagnosis.controller_state import is_controller_enabled, lease_holder
from gpuslice.commands.diagnosis.objects import DEPLOYMENTS, PODS
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.requests import our_classes
from gpuslice.kube.kinds import CLASSES


async def controller(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    if not await is_controller_enabled(reader):
        yield Finding(
            Result.NOTE, "it is turned off or not installed, so kube-scheduler allocates, with no queues"
        )
        pending = await reader.list_all(PODS, fields="status.phase=Pending")
        if gated := [key for key, pod in pending.items() if is_gated(pod)]:
            fix = "Create those pods again, or remove their scheduling gates with `gpuslice cleanup`."
            yield Finding(
                Result.FAILED, f"nothing will remove the scheduling gate of {join_names(gated)}", fix
            )
        return
    leader, deployment = await lease_holder(reader), await reader.get_chart_object(DEPLOYMENTS, CONTROLLER)
    where = f" -n {deployment.metadata.namespace}" if deployment else ""
    fix = f"See `kubectl describe deployment {CONTROLLER}{where}`, and its pods' logs."
    if leader:
        yield Finding(Result.OK, f"{leader} leads, and renews the Lease")
    else:
        yield Finding(Result.FAILED, "no replica holds the Lease, so new GPU pods wait", fix)
    if deployment and (ready := deployment.status.ready_replicas) < deployment.spec.replicas:
        yield Finding(Result.WARNING, f"{ready} of {deployment.spec.replicas} replicas are ready", fix)
    elif deployment and deployment.spec.replicas == 1:
        yield Finding(Result.NOTE, "there is no second replica to take over", "Set controller.replicas=2.")


async def classes(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    if ours := our_classes(await reader.list_all(CLASSES)):
        yield Finding(Result.OK, f"claims can name {join_names([each.key for each in ours])}")
    else:
        fix = f"Set deviceClass.create=true in the chart, or label a class of your own {MANAGED}=true."
        yield Finding(Result.FAILED, "no DeviceClass selects gpuslice's GPUs", fix)
    for each in ours:
        if (resource := each.spec.extended_resource_name) and await is_controller_enabled(reader):
            yield Finding(
                Result.WARNING,
                f"DeviceClass {each.key} has the extendedResourceName {resource}, but pods that ask for it "
                f"never start: kube-scheduler would allocate their GPUs, which {FENCE} refuses",
                f"Remove that field. To keep manifests that ask for nvidia.com/gpu, label their namespace "
                f"{CONVERT}=true.",
            )
