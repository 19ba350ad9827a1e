"""The two sockets that kubelet calls: one to find us, and one to prepare and unprepare claims."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import grpc

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.names import DRIVER
from gpuslice.plugin import cdi
from gpuslice.plugin.node import ThisNode
from gpuslice.plugin.preparer import Preparer
from gpuslice.plugin.proto import dra_pb2, dra_pb2_grpc, registration_pb2, registration_pb2_grpc

log = logging.getLogger(__name__)

_LONGEST_SOCKET_PATH = 107
_GRACE_SECONDS = 3


@asynccontextmanager
async def serving(
    node: ThisNode, preparer: Preparer, dra_socket: Path, registration_socket: Path
) -> AsyncIterator[None]:
    """Kubelet dials the first socket as soon as it sees the second, so they open in this order."""
    add_dra = partial(dra_pb2_grpc.add_DRAPluginServicer_to_server, _Claims(node, preparer))
    add_registration = partial(
        registration_pb2_grpc.add_RegistrationServicer_to_server, _Registration(node, dra_socket)
    )
    async with _listening(dra_socket, add_dra), _listening(registration_socket, add_registration):
        yield


@asynccontextmanager
async def _listening(socket: Path, add_service: Callable[[grpc.aio.Server], None]) -> AsyncIterator[None]:
    if len(bytes(socket)) > _LONGEST_SOCKET_PATH:
        raise BadInput(f"{socket} is too long for a socket: give a shorter link to kubelet's directory")
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.unlink(missing_ok=True)
    server = grpc.aio.server()
    add_service(server)
    server.add_insecure_port(f"unix:{socket}")
    socket.chmod(0o600)
    await server.start()
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)
        socket.unlink(missing_ok=True)


class _Registration(registration_pb2_grpc.RegistrationServicer):
    def __init__(self, node: ThisNode, endpoint: Path) -> None:
        self._node = node
        self._endpoint = endpoint

    async def GetInfo(self, request: object, context: object) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin", name=DRIVER, endpoint=str(self._endpoint), supported_versions=["v1.DRAPlugin"]
        )

    async def NotifyRegistrationStatus(
        self, request: registration_pb2.RegistrationStatus, context: object
    ) -> registration_pb2.RegistrationStatusResponse:
        if request.plugin_registered:
            log.info("registered with kubelet")
        else:
            self._node.warn(
                "RegistrationFailed",
                f"kubelet refused the {DRIVER} plugin ({request.error}): it needs Kubernetes 1.34 or later, "
                "and the chart's node.kubeletDirectory must be kubelet's --root-dir",
            )
        return registration_pb2.RegistrationStatusResponse()


class _Claims(dra_pb2_grpc.DRAPluginServicer):
    """Every claim asked about gets an answer of its own, whatever becomes of the others."""

    def __init__(self, node: ThisNode, preparer: Preparer) -> None:
        self._node = node
        self._preparer = preparer

    async def NodePrepareResources(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: object
    ) -> dra_pb2.NodePrepareResourcesResponse:
        async with asyncio.TaskGroup() as tasks:
            answers = {claim.uid: tasks.create_task(self._prepare(claim)) for claim in request.claims}
        return dra_pb2.NodePrepareResourcesResponse(
            claims={uid: task.result() for uid, task in answers.items()}
        )

    async def NodeUnprepareResources(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: object
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        async with asyncio.TaskGroup() as tasks:
            answers = {claim.uid: tasks.create_task(self._unprepare(claim)) for claim in request.claims}
        return dra_pb2.NodeUnprepareResourcesResponse(
            claims={uid: task.result() for uid, task in answers.items()}
        )

    async def _prepare(self, claim: dra_pb2.Claim) -> dra_pb2.NodePrepareResourceResponse:
        try:
            prepared = await self._preparer.prepare(claim.namespace, claim.name, claim.uid)
        except Exception as error:
            return dra_pb2.NodePrepareResourceResponse(error=_explain("prepare", claim, error))
        return dra_pb2.NodePrepareResourceResponse(
            devices=[
                dra_pb2.Device(
                    request_names=[holding.request.partition("/")[0]],
                    pool_name=self._node.name,
                    device_name=holding.device,
                    cdi_device_ids=[cdi.device_id(holding.id)],
                    share_id=holding.share_id or None,
                )
                for holding in prepared.holdings
            ]
        )

    async def _unprepare(self, claim: dra_pb2.Claim) -> dra_pb2.NodeUnprepareResourceResponse:
        try:
            await self._preparer.unprepare(claim.uid)
        except Exception as error:
            return dra_pb2.NodeUnprepareResourceResponse(error=_explain("unprepare", claim, error))
        return dra_pb2.NodeUnprepareResourceResponse()


def _explain(verb: str, claim: dra_pb2.Claim, error: Exception) -> str:
    """Kubelet shows this in an event on the pod. Only a fault in our own code logs a traceback."""
    expected = isinstance(error, GpusliceError | OSError)
    message = f"cannot {verb} claim {claim.namespace}/{claim.name}: {error if expected else repr(error)}"
    log.warning("%s", message, exc_info=not expected)
    return message
