"""The node's half of the chart. That its rights are enough is shown by running the plugin under them."""

import subprocess

import pytest
import typer.main
import yaml

from gpuslice.cli.main import app
from gpuslice.plugin.host.selinux import CONTAINER_FILE
from gpuslice.sandbox import programs
from gpuslice.sandbox.chart import chart_directory
from tests.cluster import skip_if_unavailable

pytestmark = pytest.mark.cluster


def helm_template(*settings):
    with skip_if_unavailable():
        helm = programs.kubernetes() / "helm"
    command = [
        helm,
        "template",
        chart_directory(),
        "--kube-version=1.34.0",
        *(f"--set={each}" for each in settings),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rendered(kind, *settings):
    done = helm_template(*settings)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return next(
        each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, "gpuslice-node")
    )


def pod(*settings):
    return rendered("DaemonSet", *settings)["spec"]["template"]["spec"]


def understood(command):
    """The options that the real command makes of a container's command line."""
    _, name, *arguments = command
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def test_values_reach_the_commands():
    plugin, agent = pod(
        "node.driverRoot=/run/nvidia/driver/",
        "plugin.evict.escaped=true",
        "agent.maxQuota=80,agent.minQuota=10,agent.updateRate=0.25,agent.windowSize=2000000",
    )["containers"]
    options = understood(plugin["command"])
    assert (str(options["driver_root"]).rstrip("/"), options["evict_escaped"]) == ("/run/nvidia/driver", True)
    assert not options["evict_unclaimed"] and options["mock_state"] is None
    options = understood(agent["command"])
    assert str(options["driver_root"]) == "/host/run/nvidia/driver"
    assert [options[name] for name in ("max_quota", "min_quota", "update_rate", "window_size")] == [
        80,
        10,
        0.25,
        2e6,
    ]
    assert agent["livenessProbe"]["exec"]["command"][-1] == str(options["state_dir"])


@pytest.mark.parametrize(
    ("settings", "allowed", "context"),
    [
        ([], False, CONTAINER_FILE),
        (["plugin.allowUnclaimedGPUs=null,plugin.seLinuxContext=null"], False, None),  # --reuse-values
        (["plugin.allowUnclaimedGPUs=true,plugin.seLinuxContext="], True, ""),
    ],
)
def test_the_nodes_guards_are_on_unless_turned_off(settings, allowed, context):
    options = understood(pod(*settings)["containers"][0]["command"])
    assert (options["allow_unclaimed_gpus"], options["selinux_context"]) == (allowed, context)


def test_with_mock_gpus_nothing_is_privileged_and_the_host_is_not_mounted():
    spec = pod(r"mock.gpus=2xA100\,2xL4")
    plugin, agent = (understood(container["command"]) for container in spec["containers"])
    assert agent["mock"] == "2xA100,2xL4" and plugin["mock_state"] == agent["mock_state"]
    assert not any(container["securityContext"].get("privileged") for container in spec["containers"])
    assert "host" not in [volume["name"] for volume in spec["volumes"]]


def test_paths_that_leave_the_pod_are_the_same_as_on_the_host():
    spec = pod("node.kubeletDirectory=/data/kubelet/")
    on_host = {
        volume["name"]: volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume
    }
    for container in spec["containers"]:
        for mount in container["volumeMounts"]:
            assert mount["name"] in ("host", "tmp", "pod") or mount["mountPath"] == on_host[mount["name"]]
    assert on_host["agent"] == "/data/kubelet/plugins/gpuslice.dev/agent"


@pytest.mark.parametrize(
    ("settings", "update", "term"),
    [
        (["node.maxSurge=null,node.joinByLabel=null"], (1, 0), ("NotIn", ["false"])),  # --reuse-values
        (["node.maxSurge=0,node.joinByLabel=true"], (0, 1), ("In", ["true"])),
    ],
)
def test_which_nodes_run_it_and_how_it_is_replaced(settings, update, term):
    spec = rendered("DaemonSet", *settings)["spec"]
    rolling, template = spec["updateStrategy"]["rollingUpdate"], spec["template"]["spec"]
    assert (rolling["maxSurge"], rolling["maxUnavailable"]) == update
    (required,) = template["affinity"]["nodeAffinity"].values()
    assert required["nodeSelectorTerms"] == [
        {"matchExpressions": [{"key": "gpuslice.dev/enabled", "operator": term[0], "values": term[1]}]}
    ]
    assert understood(template["containers"][0]["command"])["join_by_label"] == (term[0] == "In")


def test_the_right_to_evict_comes_only_with_the_setting():
    def resources(*settings):
        return {name for rule in rendered("ClusterRole", *settings)["rules"] for name in rule["resources"]}

    assert resources("plugin.evict.escaped=true") - resources() == {"pods/eviction"}


@pytest.mark.parametrize(
    "setting", ["node.driverroot=/", "node.driverRoot=run/nvidia", "agent.maxQuota=50ms", "agent.minQuota=90"]
)
def test_a_wrong_value_is_refused_by_name(setting):
    done = helm_template(setting)
    assert done.returncode and setting.partition("=")[0].rpartition(".")[2] in done.stderr
