"""Serves the page's files and its data on loopback, to whoever knows the secret in its address.

The secret is the first part of every path. A cookie would not do, since browsers send it to every port of
the same host, and so to other users' servers.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.commands.diagnosis.reader import Forbidden
from gpuslice.commands.ui.answers import Answers
from gpuslice.kube.errors import ApiError, Unavailable

_HOST = "127.0.0.1"
# Any port will do, so that the page can be reached through an SSH tunnel.
_OUR_NAMES = (_HOST, "localhost")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".txt": "text/plain"}
_VIEWS = ("/", "/queues", "/usage", "/workloads/{namespace}/{kind}/{name}")
_REFUSAL = (
    "Open the whole address that `gpuslice ui` printed. It changes each time that the command starts.\n"
)


@asynccontextmanager
async def serving(answers: Answers, port: int) -> AsyncIterator[str]:
    """Yields the page's address. Port 0 stands for any that is free."""
    secret = secrets.token_urlsafe(18)
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise GpusliceError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}): give another --port, or none"
        ) from None
    # An access log would hold the secret.
    runner = web.AppRunner(_application(answers, secret), access_log=None, shutdown_timeout=0.1)
    with listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://{_HOST}:{listener.getsockname()[1]}/{secret}/"
        finally:
            await runner.cleanup()


def _application(answers: Answers, secret: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.raw_path.partition("?")[0].removeprefix("/").partition("/")[0]
        # Another site can make its own name resolve to loopback, but its requests still bear that name.
        is_for_us = request.headers.get("Host", "").partition(":")[0] in _OUR_NAMES
        if not (is_for_us and secrets.compare_digest(given.encode(errors="replace"), secret.encode())):
            raise web.HTTPForbidden(text=_REFUSAL)
        return await handler(request)

    async def protect(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def to_the_map(request: web.Request) -> web.Response:
        raise web.HTTPFound(f"/{secret}/")

    async def spreadsheet(request: web.Request) -> web.Response:
        saved_as = {"Content-Disposition": 'attachment; filename="gpu-usage.csv"'}
        return web.Response(text=await answers.csv(request.query), content_type="text/csv", headers=saved_as)

    assets = files(__package__) / "assets"
    page = (assets / "index.html").read_text(encoding="utf-8").replace("{root}", f"/{secret}/")
    routes = dict.fromkeys(_VIEWS, _constant(page.encode(), "text/html"))
    for prefix, folder in (("/assets", assets), ("/assets/vendor", assets / "vendor")):
        for each in folder.iterdir():
            if content_type := _TYPES.get(PurePath(each.name).suffix):
                routes[f"{prefix}/{each.name}"] = _constant(each.read_bytes(), content_type)
    routes |= {
        "": to_the_map,
        "/usage.csv": _explaining(spreadsheet),
        "/api/about": _json(lambda request: answers.about()),
        "/api/map": _json(lambda request: answers.map(request.query)),
        "/api/queues": _json(lambda request: answers.queues(request.query)),
        "/api/usage": _json(lambda request: answers.usage(request.query)),
        "/api/advice": _json(lambda request: answers.advice(request.query)),
        "/api/workload": _json(lambda request: answers.workload(request.query)),
    }
    application = web.Application(middlewares=[guard])
    application.on_response_prepare.append(protect)
    application.add_routes(web.get(f"/{secret}{path}", handler) for path, handler in routes.items())
    return application


def _constant(body: bytes, content_type: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handle


def _json(ask: Callable[[web.Request], Awaitable[object]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(await ask(request)), content_type="application/json")

    return _explaining(handle)


def _explaining(handler: Handler) -> Handler:
    """Turns a failure into its message, with a status from which the page tells what kind it is."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except GpusliceError as error:
            status = _status_of(error)
            fix = ": log in to the cluster again" * (status == HTTPStatus.UNAUTHORIZED)
            return web.Response(text=f"{error}{fix}", status=status)
        except msgspec.DecodeError as error:
            text = f"the server's answer is not one that Kubernetes gives ({error})"
            return web.Response(text=text, status=HTTPStatus.BAD_GATEWAY)

    return handle


def _status_of(error: GpusliceError) -> int:
    match error:
        case BadInput():
            return HTTPStatus.BAD_REQUEST
        case Unavailable():
            return HTTPStatus.SERVICE_UNAVAILABLE
        case Forbidden():
            return HTTPStatus.FORBIDDEN
        case ApiError(status=HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN):
            return error.status
    return HTTPStatus.BAD_GATEWAY


async def serve(answers: Answers, port: int, announce: Callable[[str], None]) -> None:
    """Serves until it is cancelled. `announce` is given the address."""
    async with asyncio.TaskGroup() as tasks, serving(answers, port) as address:
        announce(address)
        await tasks.create_task(answers.live_map.run())
