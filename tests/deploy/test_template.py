"""`helm template` with no cluster gives what `helm install` makes, whatever version Helm assumes."""

import json
import subprocess

import pytest
import yaml

from gpuslice.sandbox import programs
from gpuslice.sandbox.chart import NAMESPACE, RELEASE, chart_directory
from tests.cluster import skip_if_unavailable

pytestmark = pytest.mark.cluster

GUARD = {
    ("ValidatingAdmissionPolicy", "gpuslice-count"),
    ("ValidatingAdmissionPolicyBinding", "gpuslice-count"),
}
A_CLUSTER = "--api-versions=apps/v1/DaemonSet"


def by_name(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@pytest.fixture
def template(tmp_path):
    def template(*flags):
        with skip_if_unavailable():
            command = [
                programs.kubernetes() / "helm",
                "template",
                RELEASE,
                chart_directory(),
                "-n",
                NAMESPACE,
            ]
        (tmp_path / "none").touch(0o600)
        nowhere = {"HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "none")}
        return by_name(
            subprocess.run([*command, *flags], env=nowhere, capture_output=True, check=True).stdout
        )

    return template


def test_it_is_what_a_real_install_makes(start_plane, template):
    plane = start_plane(scheduler=False)
    plane.helm("install", RELEASE, chart_directory(), "-n", NAMESPACE, "--create-namespace")
    installed, hooks = (
        by_name(plane.helm("get", part, RELEASE, "-n", NAMESPACE)) for part in ("manifest", "hooks")
    )
    rendered = template()
    if not json.loads(plane.kubectl("get", "--raw", "/version"))["gitVersion"].startswith("v1.34."):
        installed |= {key: rendered[key] for key in GUARD}
    assert rendered == installed
    assert ("Job", "gpuslice-cleanup") in hooks

    # Unlike Helm, kubectl would put an object that names no namespace in its own.
    cluster_wide = plane.kubectl("api-resources", "--namespaced=false", "--no-headers").split()
    homeless = {kind for (kind, _), each in rendered.items() if "namespace" not in each["metadata"]}
    assert homeless <= set(cluster_wide)


@pytest.mark.parametrize(
    ("flags", "guarded"),
    [
        (["--kube-version=1.34.3"], True),
        (["--kube-version=1.34.0", A_CLUSTER], True),
        (["--kube-version=1.36.0"], True),
        (["--kube-version=1.36.0", A_CLUSTER], False),
        (["--kube-version=1.35.2"], False),
        (["--kube-version=v1.35.0-gke.100"], False),
    ],
)
def test_the_count_policy_is_left_out_only_where_the_version_is_known_to_be_safe(template, flags, guarded):
    assert GUARD & template(*flags).keys() == (GUARD if guarded else set())


def test_nothing_else_in_the_chart_depends_on_a_cluster():
    words = (".Capabilities", "lookup ", ".Release.IsInstall", ".Release.IsUpgrade", "helm.sh/hook")
    templates = (chart_directory() / "templates").iterdir()
    assert {each.name for each in templates if any(word in each.read_text() for word in words)} == {
        "_helpers.tpl",
        "controller-cleanup.yaml",
        "count-guard.yaml",
    }


@pytest.mark.parametrize(
    ("value", "labels"), [("", []), ("rack", ["rack"]), ("{block,rack}", ["block", "rack"])]
)
def test_the_topology_label_may_be_one_or_a_list(template, value, labels):
    controller = template(f"--set=controller.gangs.topologyLabel={value}")[
        "Deployment", "gpuslice-controller"
    ]
    command = controller["spec"]["template"]["spec"]["containers"][0]["command"]
    assert [each for each in command if "topology" in each] == [f"--topology-label={e}" for e in labels]
