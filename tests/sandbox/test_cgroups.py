"""Where nodes' cgroups go, on copies of what each kind of host shows in /proc and /sys."""

import pytest

from gpuslice.api.errors import GpusliceError
from gpuslice.sandbox import cgroups
from gpuslice.sandbox.cgroups import Parent
from gpuslice.sandbox.programs import Unavailable


@pytest.fixture
def parents(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_SYSTEMD", tmp_path / "systemd")
    root = tmp_path / "cgroup-root"

    def find(memberships, mounts, folders):
        (tmp_path / "cgroup").write_text("\n".join(memberships))
        lines = [
            f"30 20 0:25 {shown} {root / point} rw shared:4 - {kind} cgroup rw,{options}"
            for shown, point, kind, options in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *lines]))
        for folder, handed_down in folders.items():
            (root / folder).mkdir(parents=True, exist_ok=True)
            (root / folder / "cgroup.subtree_control").write_text(handed_down)
        return {each.hierarchy: each.path.removeprefix(str(root)) for each in cgroups.parents(tmp_path, root)}

    return find


V2 = [("/", "", "cgroup2", "nsdelegate")]


def test_v1_nodes_go_below_the_caller_in_every_hierarchy(parents):
    found = parents(
        ["3:cpu,cpuacct:/", "2:memory:/jobs/7", "1:name=systemd:/user.slice", "0::/user.slice"],
        [
            ("/", "cpu,cpuacct", "cgroup", "cpu,cpuacct"),
            ("/", "memory", "cgroup", "memory"),
            ("/", "systemd", "cgroup", "xattr,name=systemd"),
            ("/", "unified", "cgroup2", "nsdelegate"),
        ],
        dict.fromkeys(["cpu,cpuacct", "memory/jobs/7", "systemd/user.slice", "unified/user.slice"], ""),
    )
    assert found == {
        "cpu,cpuacct": "/cpu,cpuacct",
        "memory": "/memory/jobs/7",
        "systemd": "/systemd/user.slice",
        "unified": "/unified/user.slice",
    }


def test_v1_in_a_container_that_is_shown_only_its_own_part(parents):
    found = parents(["2:memory:/docker/abc"], [("/docker/abc", "memory", "cgroup", "memory")], {"memory": ""})
    assert found == {"memory": "/memory"}


def test_v2_nodes_go_below_the_nearest_cgroup_that_hands_down_enough(parents):
    folders = {
        "": "cpuset cpu io memory pids",
        "user.slice": "cpu memory pids",
        "user.slice/user-1000.slice": "memory pids",
        "user.slice/user-1000.slice/session-2.scope": "",
    }
    assert parents(["0::/user.slice/user-1000.slice/session-2.scope"], V2, folders) == {"": "/user.slice"}


def test_v2_that_hands_down_too_little_is_not_changed_and_the_mend_is_named(parents):
    with pytest.raises(Unavailable, match=r"cgroup\.subtree_control"):
        parents(["0::/shell"], V2, {"": "memory pids", "shell": ""})


def test_v2_under_systemd_has_systemd_turn_the_controllers_on(parents, tmp_path):
    (tmp_path / "systemd").mkdir()
    assert parents(["0::/shell"], V2, {"": "memory pids", "shell": ""}) == {"": ""}
    root = tmp_path / "cgroup-root"
    assert "--property=Delegate=yes" in cgroups.launcher((Parent("", str(root)),))
    (root / "cgroup.subtree_control").write_text("cpu memory pids")
    assert cgroups.launcher((Parent("", str(root)),)) == []


def test_a_host_with_no_cgroups_mounted_says_so(parents):
    with pytest.raises(Unavailable, match="privileged"):
        parents(["0::/"], [], {})


def test_a_plan_cannot_have_other_folders_removed(tmp_path):
    (tmp_path / "gpuslice-1-node-1").mkdir()
    with pytest.raises(GpusliceError, match="left alone"):
        cgroups.remove((Parent("", str(tmp_path)),), ["gpuslice-1-node-1"])
    assert (tmp_path / "gpuslice-1-node-1").exists()
