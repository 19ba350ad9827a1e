"""The one way in which tests reach into a node.

It uses nothing but the API: a privileged pod on each node, as `kubectl debug node` makes. So it is the same
for the sandbox and for kind.
"""

import uuid

from gpuslice.sandbox import chart, manifests, measure
from gpuslice.sandbox.processes import wait_for

NAMESPACE = f"e2e-nodes-{uuid.uuid4().hex[:8]}"

_KILL = """
import contextlib, os, pathlib, sys
for file in pathlib.Path("/proc").glob("[0-9]*/cgroup"):
    with contextlib.suppress(OSError):
        if sys.argv[1] in file.read_text():
            os.kill(int(file.parent.name), 9)
"""
_TRACES = """
import contextlib, pathlib, sys
for path in pathlib.Path("/node").rglob("*"):
    with contextlib.suppress(OSError):
        if sys.argv[1] in path.name or (path.is_file() and sys.argv[1].encode() in path.read_bytes()):
            print(path)
"""


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster
        self.names = sorted({node for node, _ in manifests.gpus(cluster)})

    def __enter__(self):
        self._cluster.create_namespace(NAMESPACE)
        self._cluster.apply(*map(_window, self.names), namespace=NAMESPACE)
        self._cluster.wait_until_ready(NAMESPACE, *self.names)
        return self

    def __exit__(self, *_):
        self._cluster.kubectl("delete", "namespace", NAMESPACE, "--wait=false")

    def run(self, node, *command):
        """Among the node's processes, with CDI's and the plugin's folders under /node."""
        return self._cluster.kubectl("exec", node, "--namespace", NAMESPACE, "--", *command)

    def traces(self, node, text):
        """The files of the plugin, the agent and CDI that have `text` in their name or their content."""
        return self.run(node, "python", "-c", _TRACES, text).split()

    def kill(self, node, container):
        """Kills the `plugin` or the `agent`, and returns when kubelet has started it again."""
        pod = ("pod", measure.node_pod(self._cluster, node), "--namespace", chart.NAMESPACE)

        def status():
            statuses = self._cluster.get(*pod)["status"]["containerStatuses"]
            return next(each for each in statuses if each["name"] == container)

        before = status()
        container_id = before["containerID"].partition("://")[2]
        assert container_id
        self.run(node, "python", "-c", _KILL, container_id)
        wait_for(
            lambda: (now := status())["restartCount"] > before["restartCount"] and now["ready"], container
        )

    def uses(self, node, seconds):
        """Who uses each of its GPUs in the next `seconds`, by the mock's own record."""
        return measure.on_node(self._cluster, node, seconds)


def _window(node):
    folders = {"cdi": "/var/run/cdi", "plugin": "/var/lib/kubelet/plugins/gpuslice.dev"}
    pod = manifests.pod(node, [], ["sleep", "infinity"])
    pod["spec"] |= {
        "nodeName": node,
        "hostPID": True,
        "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()],
    }
    pod["spec"]["containers"][0] |= {
        "securityContext": {"runAsUser": 0, "privileged": True},
        "volumeMounts": [{"name": name, "mountPath": f"/node/{name}", "readOnly": True} for name in folders],
    }
    return pod
