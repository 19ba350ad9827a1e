"""A leader in a thread of the test, so that the test can reach its client and its clock."""

import asyncio
import copy
import threading
from contextlib import contextmanager

from gpuslice.controller.leader import Leader
from gpuslice.controller.main import LEASE
from gpuslice.controller.process.term import in_term
from gpuslice.controller.usage.accountant import UsageConfig
from gpuslice.kube.client import connect
from gpuslice.kube.clock import Clock
from gpuslice.kube.lease import Election
from gpuslice.sandbox.chart import CONTROLLER, NAMESPACE, install_without_pods
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor


def leader_without_a_client():
    """It is told directly what its watches would say, and none of that may call for a write."""
    return Leader(None, "term/1", NAMESPACE, SchedulerConfig(), Predictor(), Clock())


class Replica:
    """`latest` is the leader of the latest of its `terms`."""

    def __init__(self):
        self.terms, self.latest, self.loop = [], None, None

    def look(self, read):
        """What `read(leader)` returns, in the leader's own thread."""

        async def look():
            return read(self.latest)

        return asyncio.run_coroutine_threadsafe(look(), self.loop).result()


@contextmanager
def allocator_in_process(plane, meddle=lambda client: None, clock=None):
    """`meddle(client)` may wrap the methods of its client, to delay or lose what they send and receive.

    There is no webhook, so pods bring their own gate.
    """
    install_without_pods(plane)
    with leader_in_process(plane.kubeconfig_for(NAMESPACE, CONTROLLER), meddle, clock) as leader:
        yield leader


@contextmanager
def leader_in_process(kubeconfig, meddle=lambda client: None, clock=None, usage=None):
    """The same, where the chart is installed already."""
    leader, stop = Replica(), threading.Event()

    async def run():
        leader.loop = asyncio.get_running_loop()
        async with connect(kubeconfig) as sound, asyncio.TaskGroup() as tasks:
            election = Election(sound, NAMESPACE, LEASE, "test")

            async def lead(term):
                async with in_term(sound, NAMESPACE, term, election.leads) as own:
                    meddle(client := copy.copy(own))
                    config = SchedulerConfig(placement="best-fit")
                    parts = config, Predictor(), clock or Clock(), usage or UsageConfig()
                    leader.latest = Leader(client, term, NAMESPACE, *parts)
                    leader.terms.append(term)
                    await leader.latest.run()

            leading = tasks.create_task(election.run(lead))
            await asyncio.to_thread(stop.wait)
            leading.cancel()

    thread = threading.Thread(target=lambda: asyncio.run(run()))
    thread.start()
    try:
        yield leader
    finally:
        stop.set()
        thread.join()
