"""Tells a waiting pod's owner why, in an event and in the pod's `PodScheduled` condition.

A pod that fits nowhere is marked `Unschedulable` with its gate still on. That is what the cluster
autoscaler looks for, and kube-scheduler would say nothing of a gated pod.
"""

import asyncio
import logging
import re
from collections import OrderedDict
from typing import NoReturn

from gpuslice.api.core import Pod
from gpuslice.api.meta import Condition
from gpuslice.controller.reasons import Reason, Why
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import PODS

log = logging.getLogger(__name__)

_PREFIX = "gpuslice: "
_LONGEST_MESSAGE = 2048
# Objects applied together reach our watches in any order, so a reason must last to be worth telling.
_PATIENCE = 1.0


def scheduled_condition(pod: Pod) -> Condition | None:
    return next((condition for condition in pod.status.conditions if condition.type == "PodScheduled"), None)


def is_ours(condition: Condition) -> bool:
    return condition.message.startswith(_PREFIX)


class Explainer:
    """Writes one pod at a time, so that explaining never crowds out allocating."""

    def __init__(self, client: Client, pods: Informer[Pod], events: Recorder) -> None:
        self._client = client
        self._pods = pods
        self._events = events
        self._why: dict[str, Why] = {}
        self._due: OrderedDict[str, float] = OrderedDict()
        self._has_work = asyncio.Event()

    def explain(self, pod: Pod, why: Why) -> None:
        """A message that differs from the last one only in its counts is not news."""
        old = self._why.get(pod.key)
        if old is None or _gist(old) != _gist(why):
            self._why[pod.key] = why
            self._enqueue(pod.key)

    def forget(self, pod: Pod) -> None:
        self._why.pop(pod.key, None)
        self._due.pop(pod.key, None)

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            key, due = next(iter(self._due.items()), ("", None))
            if due is None:
                self._has_work.clear()
            elif (early := due - asyncio.get_running_loop().time()) > 0:
                await asyncio.sleep(early)
            else:
                del self._due[key]
                await self._tell(self._pods.objects[key], self._why[key])

    def _enqueue(self, key: str) -> None:
        self._due.setdefault(key, asyncio.get_running_loop().time() + _PATIENCE)
        self._has_work.set()

    async def _tell(self, pod: Pod, why: Why) -> None:
        self._events.warn(PODS, pod, why.reason, why.message)
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable" if why.reason == Reason.NO_FIT else "SchedulingGated",
            "message": _PREFIX + why.message[:_LONGEST_MESSAGE],
        }
        current = scheduled_condition(pod)
        # Once the gate is off, the condition is kube-scheduler's.
        if not pod.spec.scheduling_gates or (current and current.message == condition["message"]):
            return
        meta = pod.metadata
        change = {
            "metadata": {"resourceVersion": meta.resource_version},
            "status": {"conditions": [condition]},
        }
        try:
            await self._client.patch(
                PODS, meta.name, change, meta.namespace, subresource="status", style="strategic-merge"
            )
        except (Conflict, Unavailable):
            if pod.key in self._why:
                self._enqueue(pod.key)
        except NotFound:
            pass
        except ApiError as error:
            log.warning("pod %s: %s", pod.key, error)


def _gist(why: Why) -> tuple[str, str]:
    return why.reason, re.sub(r"\b[0-9]+\b", "", why.message)
