"""Runs a kubeconfig's credential plugin, by the protocol of client.authentication.k8s.io."""

import base64
import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgspec

from gpuslice.api.errors import GpusliceError
from gpuslice.api.meta import Struct
from gpuslice.api.times import parse_instant
from gpuslice.kube.kubeconfig import Cluster, Exec

_EXTENSION = "client.authentication.k8s.io/exec"
# The client keeps a token for a while before it asks again.
_EARLY_SECONDS = 30


class Issued(Struct, frozen=True, kw_only=True):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: str | None = None


class _Reply(Struct, frozen=True, kw_only=True):
    api_version: str
    status: Issued


class CredentialPlugin:
    """Runs the plugin again only when what it issued is about to expire."""

    def __init__(self, settings: Exec, cluster: Cluster) -> None:
        self._settings, self._cluster = settings, cluster
        self._issued, self._expires = Issued(), -math.inf
        self._running = threading.Lock()  # Many requests at once must not open many login pages.

    def issue(self) -> Issued:
        """Raises `GpusliceError` if the plugin fails, so that no request goes out as someone else."""
        with self._running:
            if time.time() >= self._expires - _EARLY_SECONDS:
                try:
                    self._issued = issued = self._run()
                    expires = issued.expiration_timestamp
                    self._expires = parse_instant(expires) if expires else math.inf
                except (OSError, ValueError, msgspec.DecodeError) as error:
                    hint = isinstance(error, FileNotFoundError) and self._settings.install_hint.strip()
                    raise GpusliceError(
                        f"the kubeconfig's credential plugin {self._settings.command} failed ({error}): "
                        f"{hint or 'log in to the cluster again, or choose another --context'}"
                    ) from None
            return self._issued

    def _run(self) -> Issued:
        settings = self._settings
        interactive = settings.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
        if settings.interactive_mode == "Always" and not interactive:
            raise ValueError("it needs a terminal")
        spec: dict[str, Any] = {"interactive": interactive}
        if settings.provide_cluster_info:
            spec["cluster"] = self._cluster_info()
        request = {"apiVersion": settings.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {each.name: each.value for each in settings.env}
        done = subprocess.run(  # Its standard error is the user's, who may be asked to log in.
            [settings.command, *settings.args],
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()},
            check=False,
        )
        if done.returncode:
            raise ValueError(f"it exited with {done.returncode}")
        reply = msgspec.json.decode(done.stdout, type=_Reply)
        if reply.api_version != settings.api_version:
            raise ValueError(f"it speaks {reply.api_version}, and not {settings.api_version}")
        if not (
            reply.status.token or (reply.status.client_certificate_data and reply.status.client_key_data)
        ):
            raise ValueError("it gave neither a token nor a certificate with its key")
        return reply.status

    def _cluster_info(self) -> dict[str, Any]:
        info: dict[str, Any] = msgspec.to_builtins(self._cluster)
        if authority := info.pop("certificate-authority", ""):
            info["certificate-authority-data"] = base64.b64encode(Path(authority).read_bytes()).decode()
        for extension in info.pop("extensions", ()):
            if extension.get("name") == _EXTENSION:
                info["config"] = extension.get("extension")
        return info
