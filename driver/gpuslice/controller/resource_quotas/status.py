"""Adds converted pods to each ResourceQuota's `status.used`, for `kubectl describe quota`.

Kubernetes writes its own count there whenever a pod ends, and at times besides. Each time, this corrects it.
No decision rests on the figure.
"""

import asyncio
import logging
from typing import NoReturn

from gpuslice.api.policy import ResourceQuota
from gpuslice.api.quantity import whole
from gpuslice.controller.resource_quotas.amounts import is_counted_by_kubernetes
from gpuslice.controller.resource_quotas.tracker import ResourceQuotaTracker
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import RESOURCE_QUOTAS

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.5


async def report_resource_quotas(
    client: Client, quotas: Informer[ResourceQuota], tracker: ResourceQuotaTracker
) -> NoReturn:
    written: dict[str, dict[str, int]] = {}  # by the quota's key
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        written = {key: figures for key, figures in written.items() if key in quotas.objects}
        outdated, tracker.outdated = tracker.outdated, {}
        for namespace in outdated:
            await asyncio.sleep(0)
            usage = tracker.usage_in(namespace)
            for key in list(usage.quotas) if usage else ():
                if not usage or key not in usage.quotas or (quota := quotas.objects.get(key)) is None:
                    continue
                converted = any(each.converted for each in usage.charges.values())
                if wrong := corrections(quota, usage.used(key), written.get(key, {}), converted=converted):
                    change = {
                        "metadata": {"resourceVersion": quota.metadata.resource_version},
                        "status": {"used": {name: str(amount) for name, amount in wrong.items()}},
                    }
                    try:
                        await client.patch(
                            RESOURCE_QUOTAS, quota.metadata.name, change, namespace, subresource="status"
                        )
                        written[key] = written.get(key, {}) | wrong
                    except ApiError as error:
                        log.info("ResourceQuota %s: %s", key, error)
                        tracker.outdated[namespace] = None


def corrections(
    quota: ResourceQuota, used: dict[str, int], written: dict[str, int], *, converted: bool
) -> dict[str, int]:
    """Returns the figures to write. A namespace in which nothing was ever `converted` is left alone.

    The API server raises its own figure before it stores a pod, so a figure of its making is never lowered.
    """
    wrong = {}
    for name, amount in used.items():
        shown = whole(quota.status.used.get(name, 0))
        may_lower = shown == written.get(name) or not is_counted_by_kubernetes(name)
        if name in quota.status.hard and ((amount > shown and converted) or (amount < shown and may_lower)):
            wrong[name] = amount
    return wrong
