"""A node without containers: the real plugin and agent on mock GPUs, and the test in kubelet's place."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import msgspec
import yaml
from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.api.config import compute_limit
from gpuslice.api.grant import Grant, GrantStatus, SliceSize, device_statuses, grant_status_of
from gpuslice.api.quantity import whole
from gpuslice.gpu import mock, mock_spec
from gpuslice.kube import kinds
from gpuslice.kube.client import connect
from gpuslice.kube.errors import Conflict
from gpuslice.plugin.claims import checkpoint
from gpuslice.plugin.devices import cdi
from gpuslice.plugin.kubelet.proto import dra_pb2, dra_pb2_grpc
from gpuslice.plugin.settings import Settings
from gpuslice.sandbox import chart
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.pki import write_kubeconfig
from gpuslice.sandbox.processes import Processes, wait_for
from tests.shim.machine import PUPPET, SHIM, Puppet

GPUS = "2xA100,L4,A100:3g.40gb+1g.10gb"
# Holds a context, without the shim, until its input ends.
_BARE_PROCESS = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
print("ready", flush=True)
sys.stdin.read()
"""


class Api:
    """The product's client as an admin, without `await`. It is many times quicker than kubectl."""

    def __init__(self, runner, stack, kubeconfig):
        self.run, self._runner, self._stack = runner.run, runner, stack
        self.client = self.run(stack.enter_async_context(connect(kubeconfig)))

    def acting_as(self, kubeconfig):
        return Api(self._runner, self._stack, kubeconfig)

    def __getattr__(self, verb):
        return lambda *arguments, **options: self.run(getattr(self.client, verb)(*arguments, **options))

    def events(self, subject, reason):
        query = {"fieldSelector": f"involvedObject.name={subject},reason={reason}"}
        return [
            event["message"]
            for event in json.loads(self.request("GET", "/api/v1/events", query=query))["items"]
        ]


@contextmanager
def admin_api(plane):
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            yield Api(runner, stack, plane.kubeconfig)
        finally:
            runner.run(stack.aclose())


def join(plane, api, name):
    """Makes a Node, and returns a kubeconfig whose token, like that of the plugin's pod, names it."""
    api.create(kinds.NODES, {"metadata": {"name": name}})
    token = plane.kubectl(
        *("create", "token", "gpuslice-node", "-n", chart.NAMESPACE),
        *("--bound-object-kind=Node", f"--bound-object-name={name}"),
    )
    path = plane.directory / "pki" / f"{name}.kubeconfig"
    return write_kubeconfig(path, plane.server, plane.authority.certificate, {"token": token.strip()})


def share(device, memory=None, compute=1, request="gpu", **fields):
    """An allocation result. Without `memory`, it holds the device exclusively."""
    result = {"request": request, "driver": "gpuslice.dev", "device": device}
    if memory is not None:
        result |= {
            "shareID": str(uuid.uuid4()),
            "consumedCapacity": {"memory": memory, "compute": str(compute)},
        }
    return result | fields


def limit(percent, source="FromClaim"):
    parameters = {"apiVersion": "gpuslice.dev/v1alpha1", "kind": "SliceConfig", "computeLimit": percent}
    return {"source": source, "opaque": {"driver": "gpuslice.dev", "parameters": parameters}}


def _entry(claim, result):
    held = result.consumed_capacity
    first = SliceSize(
        memory=whole(held.get("memory", "1Gi")),
        compute=whole(held.get("compute", 100)),
        limit=compute_limit(claim.status.allocation.devices.config, result.request),
    )
    return grant_status_of(claim, result) or GrantStatus(grant=Grant(figures=first, before=first))


class Machine:
    def __init__(
        self,
        api: Api,
        controller: Api,
        processes: Processes,
        directory: Path,
        plane: ControlPlane,
        namespace: str,
    ):
        self.api, self.controller, self.processes, self.namespace = api, controller, processes, namespace
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.mock_state = directory / "mock"
        self.settings = Settings(
            node_name=self.name,
            kubelet_directory=directory / "kubelet",
            cdi_directory=directory / "cdi",
            mock_state=self.mock_state,
            host_root=directory / "host",
            kubeconfig=join(plane, api, self.name),
            proc=directory / "proc",
            pod_uid=str(uuid.uuid4()),
            patience=0.2,
            interval=0.1,
            use_interval=0.1,
            sweep_interval=3600,
            short_grace=3600,
            wake_after=3600,
        )
        self.claims = []
        self.boot()

    def boot(self):
        """A real reboot may renumber the cards. This one always does."""
        self.boot_id = str(uuid.uuid4())
        self.gpus = mock_spec.parse(GPUS, self.boot_id)
        path = self.settings.proc / "sys/kernel/random/boot_id"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{self.boot_id}\n")

    def start_agent(self, *wrapper):
        flags = [
            f"--state-dir={self.settings.agent_directory}",
            f"--mock={GPUS}",
            f"--mock-seed={self.boot_id}",
        ]
        command = [
            sys.executable,
            "-m",
            "gpuslice",
            "agent",
            *flags,
            f"--mock-state={self.mock_state}",
        ]
        self.processes.start("agent", [*wrapper, *command])
        self.wait_for(self._agent_status, "the agent")

    def start_plugin(self, **changes):
        """Stopping it is a SIGKILL."""
        log = self.processes.log("plugin")
        start = log.stat().st_size if log.exists() else 0
        self.launch_plugin("plugin", **changes)
        looked = re.compile(rb"NVML answers for|devices: none")
        self.wait_for(lambda: looked.search(log.read_bytes(), start), "the plugin to look for GPUs")

    def launch_plugin(self, name, **changes):
        settings = msgspec.json.encode(replace(self.settings, **changes), enc_hook=str).decode()
        self.processes.start(name, [sys.executable, Path(__file__).with_name("launch.py"), settings])

    def stop_in_good_order(self, name):
        os.kill(pid := self.processes.pid(name), signal.SIGTERM)
        assert os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status == 0
        self.processes.stop(name)

    @contextmanager
    def without_api_server(self, **changes):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            config = yaml.safe_load(self.settings.kubeconfig.read_text())
            config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{deaf.getsockname()[1]}"
            path = self.settings.kubeconfig.with_name("deaf.kubeconfig")
            path.write_text(yaml.safe_dump(config))
            self.restart_plugin(kubeconfig=path, **changes)
            yield
            self.restart_plugin()

    def restart_plugin(self, **changes):
        self.processes.stop("plugin")
        self.start_plugin(**changes)

    def wait_for(self, condition, what):
        return wait_for(lambda: self.processes.check() or condition(), what, timeout=60, pause=0.03)

    def wait_until_ready(self):
        self.wait_for(
            lambda: self.settings.checkpoint.exists() and self.slices(), "the plugin's checkpoint and slice"
        )

    # The cluster's part.

    def claim(self, *results, config=(), name=None):
        """Creates a claim, and allocates it as told, whatever there is room for."""
        requests = {}
        for result in results:
            request, _, alternative = result["request"].partition("/")
            wanted = {"deviceClassName": "gpuslice.dev"}
            if alternative:
                requests[request] = {"firstAvailable": [wanted | {"name": alternative}]}
            else:
                requests[request] = {"exactly": wanted | {"adminAccess": result.get("adminAccess")}}
        spec = {"devices": {"requests": [{"name": name} | request for name, request in requests.items()]}}
        body = {"metadata": {"name": name or f"claim-{uuid.uuid4().hex[:8]}"}, "spec": spec}
        claim = self.api.create(kinds.CLAIMS, body, self.namespace)
        self.claims.append(claim)
        return self.allocate(claim, *results, config=config)

    def allocate(self, claim, *results, config=()):
        devices = {"results": [{"pool": self.name} | result for result in results], "config": config}
        status = {"status": {"allocation": {"devices": devices} if results else None}}
        return self.controller.patch(
            kinds.CLAIMS, claim.metadata.name, status, self.namespace, subresource="status"
        )

    def standing(self, claim, position=0):
        claim = self.api.get(kinds.CLAIMS, claim.metadata.name, self.namespace)
        return grant_status_of(claim, claim.status.allocation.devices.results[position])

    def grant(self, claim, memory=None, position=0, measure=False, **figures):
        """Grants new figures, whatever there is room for. With none, it only sets `measure`."""
        if memory:
            figures["memory"] = whole(memory)

        def granted(old):
            grant = replace(old.grant, measure=measure)
            if figures:
                new, kept = replace(old.in_force, **figures), old.suspended
                grant = replace(grant, generation=grant.generation + 1, figures=new, before=old.in_force)
                grant = replace(grant, suspension=kept, suspension_before=kept)
            return replace(old, grant=grant)

        return self.write_grants(claim, granted, [position])

    def write_grants(self, claim, change, positions=None):
        """Replaces each entry, or those at `positions`, with what `change` makes of it, in one patch."""
        while True:
            claim = self.api.get(kinds.CLAIMS, claim.metadata.name, self.namespace)
            results = claim.status.allocation.devices.results
            chosen = results if positions is None else [results[each] for each in positions]
            changes = [(result, change(_entry(claim, result))) for result in chosen]
            patch = {
                "metadata": {"resourceVersion": claim.metadata.resource_version},
                "status": {"devices": device_statuses(claim, changes)},
            }
            with suppress(Conflict):
                return self.controller.patch(
                    kinds.CLAIMS, claim.metadata.name, patch, self.namespace, subresource="status"
                )

    def answer(self, claim, position=0):
        return self.wait_for(lambda: self.standing(claim, position).answer, "the node's answer")

    def resize(self, claim, memory=None, **figures):
        """The reason of the node's answer."""
        self.grant(claim, memory, **figures)
        return self.answer(claim, figures.get("position", 0)).reason

    def delete(self, claim):
        self.api.delete(kinds.CLAIMS, claim.metadata.name, self.namespace)

    def pod(self, *claims, phase="Running", **metadata):
        spec = {
            "nodeName": self.name,
            "containers": [{"name": "main", "image": "none"}],
            "resourceClaims": [
                {"name": c.metadata.name, "resourceClaimName": c.metadata.name} for c in claims
            ],
        }
        name = f"pod-{uuid.uuid4().hex[:8]}"
        self.api.create(kinds.PODS, {"metadata": {"name": name, **metadata}, "spec": spec}, self.namespace)
        status = {"status": {"phase": phase}}
        return self.api.patch(kinds.PODS, name, status, self.namespace, subresource="status")

    def slices(self):
        return self.api.list(kinds.SLICES, fields=f"spec.nodeName={self.name}").items

    # Kubelet's part.

    @contextmanager
    def dial(self, path):
        with grpc.insecure_channel(f"unix:{path}", [("grpc.default_authority", "localhost")]) as channel:
            yield channel

    @contextmanager
    def calling(self, verb, *claims, timeout=45):
        """Yields the future of a NodePrepareResources or NodeUnprepareResources call."""
        named = [
            dra_pb2.Claim(namespace=m.namespace, name=m.name, uid=m.uid) for m in (c.metadata for c in claims)
        ]
        request = getattr(dra_pb2, f"Node{verb}ResourcesRequest")(claims=named)
        with self.dial(self.settings.endpoint) as channel:
            method = getattr(dra_pb2_grpc.DRAPluginStub(channel), f"Node{verb}Resources")
            yield method.future(request, timeout=timeout, wait_for_ready=True)

    def call(self, verb, *claims):
        with self.calling(verb, *claims) as future:
            return future.result().claims

    def prepare(self, claim):
        answer = self.call("Prepare", claim)[claim.metadata.uid]
        assert not answer.error, answer.error
        return list(answer.devices)

    def refusal(self, claim):
        answer = self.call("Prepare", claim)[claim.metadata.uid]
        assert answer.error and not answer.devices
        return answer.error

    def unprepare(self, *claims):
        errors = {uid: answer.error for uid, answer in self.call("Unprepare", *claims).items()}
        assert errors == {claim.metadata.uid: "" for claim in claims}

    # The runtime's part.

    def spec_path(self, claim):
        return cdi.spec_path(self.settings.cdi_directory, claim.metadata.uid)

    def mounts(self, *devices):
        """The host's path by the container's, for a container given these devices of prepare's answers."""
        wanted = {name for device in devices for name in device.cdi_device_ids}
        mounts = {}
        for path in self.settings.cdi_directory.glob("*.json"):
            spec = json.loads(path.read_text())
            for device in spec["devices"]:
                if (name := f"{spec['kind']}={device['name']}") in wanted:
                    wanted.remove(name)
                    for mount in spec["containerEdits"]["mounts"] + device["containerEdits"]["mounts"]:
                        assert Path(mount["hostPath"]).exists()
                        assert (
                            mounts.setdefault(mount["containerPath"], mount["hostPath"]) == mount["hostPath"]
                        )
        assert not wanted, "no spec has these devices"
        return mounts

    @contextmanager
    def bare_process(self, index):
        environment = mock.environment(self.mock_state) | {"CUDA_VISIBLE_DEVICES": self.gpus[index].uuid}
        command = [sys.executable, "-c", _BARE_PROCESS]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process:
            assert process.stdout.readline() == b"ready\n"
            yield process

    @contextmanager
    def program(self, claim, wait=True):
        """A CUDA program under the shim, in the claim's one slice. Without `wait`, it is still starting."""
        (held,) = (use.slice for use in self.uses(claim))
        environment = mock.environment(self.mock_state) | {
            "CUDA_VISIBLE_DEVICES": held.gpu,
            "LD_PRELOAD": str(SHIM),
            "GPUSLICE_SLICES": str(self.settings.agent_directory / "slices" / held.id),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(PUPPET, env=environment, text=True, **pipes) as process:
            try:
                puppet = Puppet(process)
                (puppet if wait else puppet.send)("start()")
                yield puppet
            finally:
                process.kill()

    # What the node holds.

    def checkpointed(self, claim):
        stored = checkpoint.decode(self.settings.checkpoint.read_bytes()).claims
        held = next(each.devices for each in stored if each.uid == claim.metadata.uid)
        return sorted((each.memory >> 20, each.compute, each.limit) for each in held)

    def booked(self):
        return {claim.uid for claim in checkpoint.decode(self.settings.checkpoint.read_bytes()).claims}

    def uses(self, claim=None):
        """Waits for the agent, which starts again whenever it lets go of NVML. The plugin may be dead."""
        status = wait_for(self._agent_status, "the agent", timeout=60, pause=0.03)
        return [use for use in status.slices if claim is None or use.slice.id.startswith(claim.metadata.uid)]

    def enforced(self, claim):
        return sorted((u.slice.memory >> 20, u.slice.compute, u.slice.limit) for u in self.uses(claim))

    def traces(self, claim):
        """Everywhere on the node that still mentions a claim."""
        uid = claim.metadata.uid
        roots = self.settings.cdi_directory, self.settings.directory
        # Unlike rglob, os.walk does not mind a folder that goes while it looks.
        found = (each for root in roots for each in os.walk(root))
        paths = [Path(top, name) for top, folders, files in found for name in folders + files if uid in name]
        return [*paths, *self.uses(claim), *(["the checkpoint"] if uid in self.booked() else [])]

    def _agent_status(self):
        try:
            return self.api.run(control.status(self.settings.agent_directory))
        except control.AgentUnavailable:
            return None
