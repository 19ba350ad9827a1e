"""Serves the admission webhooks and the probes on every replica. None of them writes anything.

The webhooks give claims to pods that ask for GPUs in other ways, gate the pods that may need gpuslice,
convert claims on NVIDIA's classes, and tell of mistakes in claims and workloads.
"""

import base64
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert, decode_json
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.meta import pod_option
from gpuslice.api.names import RANK_WEIGHTS
from gpuslice.api.ranks import cpu_limit_warning
from gpuslice.api.text import printable
from gpuslice.controller.webhook.convert import Converter, Rewritten
from gpuslice.controller.webhook.gate import GateInjector, cpu_patch
from gpuslice.controller.webhook.warnings import ClaimChecker
from gpuslice.controller.webhook.workloads import WorkloadChecker
from gpuslice.manifests.jobs import JOB_KINDS

PATH = "/gate"
_MAX_REVIEW_BYTES = 8 << 20  # The API server takes objects of up to 3 MiB.
_MAX_WARNINGS = 12  # The API server passes on 4,096 characters of them.

T = TypeVar("T")


class _Kind(msgspec.Struct):
    kind: str = ""


class _Request(msgspec.Struct, Generic[T]):
    uid: str
    object: T
    old_object: msgspec.Raw = msgspec.field(name="oldObject", default=msgspec.Raw(b"null"))
    namespace: str = ""
    operation: str = "CREATE"
    kind: _Kind = msgspec.field(default_factory=_Kind)


class _Review(msgspec.Struct, Generic[T]):
    request: _Request[T]


@dataclass(frozen=True)
class ReviewHandlers:
    """Answers the AdmissionReviews of the webhooks."""

    injector: GateInjector
    converter: Converter
    checker: ClaimChecker

    async def gate(self, http: web.Request) -> web.Response:
        request = await _read(http, _Review[Pod])
        pod = request.object
        warning = pod_option(pod, RANK_WEIGHTS) and cpu_limit_warning(pod)
        patch = self.injector.patch_for(pod, request.namespace) + cpu_patch(pod)
        return _reply(request.uid, patch, [warning] if warning else [])

    async def convert(self, http: web.Request) -> web.Response:
        return await self._rewrite_pod(http, self.converter.convert, "the pod cannot be converted to claims")

    async def add_slice(self, http: web.Request) -> web.Response:
        return await self._rewrite_pod(http, self.converter.add_slice, "the pod's GPU slice cannot be made")

    async def convert_claim(self, http: web.Request, *, opted_in: bool) -> web.Response:
        request = await _read(http, _Review[dict[str, Any]])
        # Only a claim that was converted is sent on an update, when its manifest is applied again.
        opted_in |= request.operation == "UPDATE"
        try:
            claim, warnings = self.converter.convert_claim(request.object, opted_in=opted_in)
        except BadInput as error:
            return _reply(request.uid, denial=f"the claim cannot be converted from NVIDIA's class: {error}")
        return _reply(request.uid, _patch(request.object, claim), warnings)

    async def check_workload(self, http: web.Request) -> web.Response:
        request = await _read(http, _Review[dict[str, Any]])
        old = decode_json(request.old_object, dict[str, Any]) if request.operation == "UPDATE" else None
        try:
            warnings = WorkloadChecker(self.converter).review(request.object, old, request.namespace)
        except BadInput as error:
            return _reply(request.uid, denial=str(error))
        return _reply(request.uid, warnings=warnings)

    async def warn(self, http: web.Request) -> web.Response:
        request = await _read(http, _Review[msgspec.Raw])
        if (kind := request.kind.kind) not in JOB_KINDS:
            warnings = await self.checker.warnings_for(kind, request.object, request.namespace)
        elif isinstance(job := msgspec.json.decode(request.object), dict):
            warnings = WorkloadChecker(self.converter).deadline_warnings(job, request.namespace)
        else:
            warnings = []
        return _reply(request.uid, warnings=warnings)

    async def _rewrite_pod(
        self, http: web.Request, rewrite: Callable[[dict[str, Any], str], Rewritten], failure: str
    ) -> web.Response:
        request = await _read(http, _Review[dict[str, Any]])
        try:
            pod, warnings = rewrite(request.object, request.namespace)
        except BadInput as error:
            return _reply(request.uid, denial=f"{failure}: {error}")
        patch = _patch(request.object, pod)
        # The gate's own webhook may have skipped the pod, which had no claims, and it fails open.
        if patch and request.operation == "CREATE":
            patch += self.injector.patch_for(convert(pod, Pod), request.namespace)
        return _reply(request.uid, patch, warnings)


def _patch(old: dict[str, Any], new: dict[str, Any]) -> list[dict[str, Any]]:
    changed = (part for part in ("metadata", "spec") if new.get(part) != old.get(part))
    return [{"op": "add", "path": f"/{part}", "value": new[part]} for part in changed]


async def _read(http: web.Request, shape: type[_Review[T]]) -> _Request[T]:
    try:
        return decode_json(await http.read(), shape).request
    except msgspec.DecodeError as error:
        raise web.HTTPBadRequest(text=f"not an AdmissionReview for {http.path}: {error}") from error


def _reply(
    uid: str, patch: Sequence[dict[str, Any]] = (), warnings: Sequence[str] = (), denial: str = ""
) -> web.Response:
    response: dict[str, Any] = {"uid": uid, "allowed": not denial}
    if denial:
        response["status"] = {"code": 400, "message": denial}
    if warnings:  # The API server drops a warning that has a control character.
        response["warnings"] = [printable(each) for each in warnings[:_MAX_WARNINGS]]
    if patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(msgspec.json.encode(patch)).decode()}
    return web.json_response(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )


@asynccontextmanager
async def serve(
    handlers: ReviewHandlers,
    ready: Callable[[], bool],
    host: str | None,
    port: int,
    tls: ssl.SSLContext,
    *,
    liveness_error: Callable[[], str] = lambda: "",
) -> AsyncIterator[None]:
    """Listens while the context is open. `liveness_error` returns why to restart this replica, or nothing."""

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text=why, status=503) if (why := liveness_error()) else web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(text="starting", status=503)

    app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
    reviews: dict[str, Handler] = {
        PATH: handlers.gate,
        "/slice": handlers.add_slice,
        "/convert": handlers.convert,
        "/convert-claim": partial(handlers.convert_claim, opted_in=True),
        "/convert-unserved-claim": partial(handlers.convert_claim, opted_in=False),
        "/workload": handlers.check_workload,
        "/warn": handlers.warn,
    }
    app.add_routes([web.post(path, handler) for path, handler in reviews.items()])
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", readiness)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            raise GpusliceError(
                f"the webhook cannot listen on port {port} ({error.strerror}): give another --webhook-port"
            ) from error
        yield
    finally:
        await runner.cleanup()
