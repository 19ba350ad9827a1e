"""What can be checked of kind and of the workflows on a machine that runs neither."""

import subprocess
import sys

import pytest
import yaml

from e2e import kind
from gpuslice.commands.doctor.versions import NEWEST_KNOWN
from gpuslice.sandbox import programs
from tests.cluster import skip_if_unavailable

WORKFLOW = kind.TOP / ".github/workflows/test.yaml"


@pytest.mark.cluster
@pytest.mark.parametrize("workflow", sorted(WORKFLOW.parent.iterdir()), ids=lambda path: path.name)
def test_actionlint_and_shellcheck_accept_the_workflow(workflow):
    with skip_if_unavailable():
        linters = programs.conda_prefix("workflow-linters", "actionlint>=1.7", "shellcheck>=0.9") / "bin"
    command = [linters / "actionlint", workflow]
    done = subprocess.run(command, cwd=kind.TOP, capture_output=True, text=True, env={"PATH": str(linters)})
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_workflow_covers_each_minor_version_from_the_sandboxs_to_the_newest_known():
    versions = yaml.safe_load(WORKFLOW.read_text())["jobs"]["kind"]["strategy"]["matrix"]["kubernetes"]
    minors = [int(each.split(".")[1]) for each in versions]
    assert versions[0] == programs.KUBERNETES_VERSION
    assert minors == list(range(minors[0], NEWEST_KNOWN[1] + 1))


@pytest.mark.cluster
def test_kind_reads_our_configuration(tmp_path):
    with skip_if_unavailable():
        program = kind.kind_program()

    def complaint(config):
        """With no PATH it finds no container engine, which it looks for once it has read the file."""
        command = [program, "create", "cluster", "--config=-"]
        env = {"PATH": "", "HOME": str(tmp_path)}
        return subprocess.run(command, input=config, capture_output=True, text=True, env=env).stderr

    assert "docker" in complaint(kind.CONFIG.read_text())
    assert "featureGate " in complaint(kind.CONFIG.read_text().replace("featureGates", "featureGate"))


def test_without_docker_it_says_what_to_do_instead():
    command = [sys.executable, "-m", "e2e.kind"]
    done = subprocess.run(command, cwd=kind.TOP, capture_output=True, text=True, env={"PATH": ""})
    assert done.returncode == 1
    assert done.stderr.endswith("start one, or run `make e2e`\n")
