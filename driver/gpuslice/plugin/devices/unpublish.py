"""Tells a plugin that is stopping whether another will follow, and withdraws the GPUs of a disabled node.

Kubelet would delete the ResourceSlice too, but only after half a minute, in which pods could be sent to a
node that will never prepare their claims.
"""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus

from gpuslice.api.chart import DAEMON_SET
from gpuslice.api.names import DRIVER, ENABLED
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.kinds import DAEMON_SETS, NODES, SLICES

log = logging.getLogger(__name__)

_API_SECONDS = 3
# A removal takes the plugin's account and rights with it.
_REMOVED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


async def unpublish_if_disabled(client: Client, node_name: str, join_by_label: bool) -> bool:
    """Deletes the node's ResourceSlices if its label has disabled it, and returns whether it has.

    It is for a plugin that is stopping, and publishes no more. Any other stop leaves the slice to the next
    plugin.
    """
    disabled = False
    try:
        async with asyncio.timeout(_API_SECONDS):
            label = (await client.get(NODES, node_name)).metadata.labels.get(ENABLED)
            if disabled := label == "false" or (join_by_label and label != "true"):
                log.info("withdrawing the GPUs, since the node's label %s is %s", ENABLED, label or "gone")
                ours = await client.list(SLICES, fields=f"spec.nodeName={node_name},spec.driver={DRIVER}")
                for each in ours.items:
                    with suppress(NotFound):
                        await client.delete(SLICES, each.key, uid=each.metadata.uid)
    except (ApiError, TimeoutError) as error:
        log.warning("cannot tell whether the node has left: %s", str(error) or "the API server is silent")
    return disabled


async def is_removed(client: Client, namespace: str) -> bool:
    """Says whether the plugins' DaemonSet is being deleted, or has gone."""
    try:
        async with asyncio.timeout(_API_SECONDS):
            return bool((await client.get(DAEMON_SETS, DAEMON_SET, namespace)).metadata.deletion_timestamp)
    except ApiError as error:
        return error.status in _REMOVED
    except TimeoutError:
        return False
