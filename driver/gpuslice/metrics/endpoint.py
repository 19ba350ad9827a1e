"""Serves /metrics from the daemon's event loop, so that collectors can read its state without locks."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from aiohttp import web
from prometheus_client import Metric, ProcessCollector, disable_created_metrics, generate_latest

from gpuslice.kube.client import Client
from gpuslice.metrics.daemon import ErrorCount, of_daemon
from gpuslice.metrics.families import Labels, labelled

log = logging.getLogger(__name__)

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"
# Anyone in the cluster may ask. An answer is kept this many times as long as it took to make.
_KEPT_FOR = 20
_RETRY_SECONDS = 5


class Address(NamedTuple):
    """The address for metrics. An empty `host` means every address of the pod, and port 0 means none."""

    host: str | None = None
    port: int = 0


@dataclass(frozen=True)
class Collector:
    collect: Callable[[], Iterable[Metric]]


async def serve(
    address: Address,
    component: str,
    client: Client,
    collect: Callable[[], Iterable[Metric]],
    *,
    labels: Labels | None = None,
    json_pages: Mapping[str, Callable[[], bytes]] | None = None,
    rendered: Callable[[], bytes] = bytes,
) -> None:
    """Serves metrics until it is cancelled, with `labels` on every series of ours.

    `rendered` returns further metrics as text, for those that are too many to render during a scrape.
    If the port is taken, it waits for it and does not fail, because the daemon's real work matters more.
    """
    if not address.port:
        return
    disable_created_metrics()  # type: ignore[no-untyped-call]
    errors, process = ErrorCount(), ProcessCollector(registry=None)

    def everything() -> Iterator[Metric]:
        yield from labelled(chain(of_daemon(component, client, errors), collect()), labels or {})
        yield from process.collect()

    app = web.Application()
    metrics = _page(lambda: generate_latest(Collector(everything)) + rendered(), _EXPOSITION)
    app.router.add_get("/metrics", metrics)
    for path, make in (json_pages or {}).items():
        app.router.add_get(path, _page(make, "application/json"))
    # What strangers send to the port is not ours to log, nor to count as our errors.
    quiet = logging.getLogger(f"{__name__}.requests")
    quiet.disabled = True
    runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=1, keepalive_timeout=75)
    await runner.setup()
    logging.getLogger().addHandler(errors)
    try:
        await _listen(runner, address)
        await asyncio.Future()
    finally:
        logging.getLogger().removeHandler(errors)
        await runner.cleanup()


async def _listen(runner: web.AppRunner, address: Address) -> None:
    warned = False
    while True:
        site = web.TCPSite(runner, *address)
        try:
            return await site.start()
        except OSError as error:
            await site.stop()
            if not warned:
                message = "no metrics until port %d can be used (%s): free it, or give another --metrics-port"
                log.warning(message, address.port, error.strerror)
            warned = True
        await asyncio.sleep(_RETRY_SECONDS)


def _page(make: Callable[[], bytes], content_type: str) -> Callable[[web.Request], Awaitable[web.Response]]:
    body, stale_at = b"", -math.inf

    async def answer(request: web.Request) -> web.Response:
        nonlocal body, stale_at
        if time.monotonic() >= stale_at:
            began = time.thread_time()
            try:
                body = make()
            except Exception:
                log.exception("could not answer %s", request.path)
                raise web.HTTPInternalServerError from None
            stale_at = time.monotonic() + _KEPT_FOR * (time.thread_time() - began)
        return web.Response(body=body, headers={"Content-Type": content_type})

    return answer
