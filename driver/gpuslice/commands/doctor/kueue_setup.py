"""Reads how Kueue is set up, from its Deployment and the ConfigMap that this mounts."""

import re
from dataclasses import dataclass

import msgspec
import yaml

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Struct
from gpuslice.commands.diagnosis.objects import Container
from gpuslice.commands.diagnosis.pod_templates import DEPLOYMENTS
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.doctor.versions import Version, parse_version
from gpuslice.kube.kinds import CONFIG_MAPS

_FILE = "controller_manager_config.yaml"
_DEFAULT_NAMESPACE = "kueue-system"
_COUNTS_CLAIMS: Version = (0, 18, 0)
_WAITS_FOR_PODS: Version = (0, 19, 0)


class ClassMapping(Struct, frozen=True, kw_only=True):
    name: str
    device_class_names: tuple[str, ...] = ()
    sources: tuple[Struct, ...] | None = None


class _Resources(Struct, frozen=True, kw_only=True):
    device_class_mappings: tuple[ClassMapping, ...] | None = None
    quota_check_strategy: str = ""


class _WaitForPodsReady(Struct, frozen=True, kw_only=True):
    enable: bool | None = None
    """Only the configuration's version v1beta1 has this."""
    timeout: str = ""


class _Configuration(Struct, frozen=True, kw_only=True):
    feature_gates: dict[str, bool] | None = None
    resources: _Resources | None = None
    wait_for_pods_ready: _WaitForPodsReady | None = None


@dataclass(frozen=True, slots=True)
class KueueSetup:
    source: str
    """Names the ConfigMap that holds the configuration."""
    counts_claims: bool
    mappings: dict[str, ClassMapping]
    """The mapping of each DeviceClass that has one."""
    ignores_undeclared: bool
    """Whether a workload may ask for a resource that its ClusterQueue does not cover."""
    pods_ready_timeout: str
    """How long an admitted workload's pods have to become ready, or "" if there is no limit."""


async def read_setup(reader: ClusterReader) -> KueueSetup | None:
    """Returns None if Kueue's manager is not found. Raises `BadInput` if its configuration is invalid."""
    found = await reader.list_all(DEPLOYMENTS, labels="control-plane=controller-manager")
    # Anyone can create a Deployment like it in a namespace of their own.
    for deployment in sorted(
        found.values(),
        key=lambda each: (each.metadata.namespace != _DEFAULT_NAMESPACE, each.metadata.creation_timestamp),
    ):
        pod = deployment.spec.template.spec
        manager = next((each for each in pod.containers if "kueue" in each.image), None)
        for name in (each.config_map.name for each in pod.volumes if each.config_map and manager):
            config_map = await reader.get(CONFIG_MAPS, name, deployment.metadata.namespace)
            if manager and config_map and _FILE in config_map.data:
                return parse_setup(f"ConfigMap {config_map.key}", config_map.data[_FILE], manager)
    return None


def parse_setup(source: str, text: str, manager: Container) -> KueueSetup:
    """Applies the defaults of the version in the manager's image tag, or else those of the latest."""
    try:
        config = msgspec.convert(yaml.safe_load(text) or {}, _Configuration)
    except (yaml.YAMLError, ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"{source} holds no valid configuration ({cause})") from None
    tag = manager.image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    version = parse_version(tag) or _WAITS_FOR_PODS
    flags = re.findall(r"(\w+)=(true|false)\b", " ".join(manager.command + manager.args))
    gates = (config.feature_gates or {}) | {name: value == "true" for name, value in flags}
    resources, waiting = config.resources or _Resources(), config.wait_for_pods_ready
    waits = version >= _WAITS_FOR_PODS if waiting is None else waiting.enable is not False
    return KueueSetup(
        source=source,
        counts_claims=gates.get("KueueDRAIntegration", version >= _COUNTS_CLAIMS)
        or gates.get("DynamicResourceAllocation", False),
        mappings={
            name: each for each in resources.device_class_mappings or () for name in each.device_class_names
        },
        ignores_undeclared=resources.quota_check_strategy == "IgnoreUndeclared",
        pods_ready_timeout=((waiting and waiting.timeout) or "30m")
        if waits and not gates.get("DisableWaitForPodsReady")
        else "",
    )
