"""What a user can do in a namespace of their own."""

import json
import subprocess

from pytest import approx

from gpuslice.api.names import SUSPEND
from gpuslice.sandbox import manifests
from gpuslice.sandbox.processes import wait_for

GIB = 1 << 30
IDLE = ("sh", "-c", "trap exit TERM; sleep infinity & wait")


def held_to(limit):
    """Equals a percent of GPU time up to `limit`. benchmarks/ are exact; a busy machine may give far less."""
    most, least = limit + 4, limit / 2
    return approx((most + least) / 2, abs=(most - least) / 2)


def workload(*args):
    return [*manifests.WORKLOAD, *args]


def model(name):
    return f'device.attributes["gpuslice.dev"].productName.contains("{name}")'


def events_in(text):
    """The workload prints one JSON object a line."""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


class Tenant:
    def __init__(self, cluster, namespace):
        self.cluster = cluster
        self.namespace = namespace

    def __enter__(self):
        self.cluster.create_namespace(self.namespace)
        return self

    def __exit__(self, *_):
        print(self.kubectl("events"))  # pytest shows it if the test failed.
        self.kubectl("delete", "deployments,jobs", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        wait_for(lambda: not self.get("pods"), "the pods to go")
        self.kubectl("delete", "resourceclaims", "--all")
        self.cluster.kubectl("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")

    def kubectl(self, *args):
        return self.cluster.kubectl("--namespace", self.namespace, *args)

    def get(self, *args):
        return self.cluster.get("--namespace", self.namespace, *args)

    def apply(self, *objects):
        self.cluster.apply(*objects, namespace=self.namespace)

    def submit(self, name, command=IDLE, **claim):
        """A pod with a slice of its own. `claim` is for `manifests.template`."""
        self.apply(manifests.template(name, **claim), manifests.pod(name, [name], command))

    def start(self, name, command=IDLE, **claim):
        self.submit(name, command, **claim)
        self.wait_until_ready(name)

    def wait_until_ready(self, *pods):
        self.cluster.wait_until_ready(self.namespace, *pods)

    def running(self):
        return {pod["metadata"]["name"] for pod in self.get("pods") if pod["status"]["phase"] == "Running"}

    def placements(self):
        return manifests.placements(self.cluster, self.namespace)

    def gpu_of(self, pod):
        """Its node and device name."""
        (gpu,) = self.placements()[pod]
        return gpu

    def output(self, pod, until):
        """The events that the pod's workload has printed, once one of the kind `until` is among them."""

        def read():
            events = events_in(self.kubectl("logs", pod))
            kinds = {each["event"] for each in events}
            assert "failed" not in kinds, events
            return events if until in kinds else None

        return wait_for(read, f"{pod} to print {until}")

    def execute(self, pod, *command):
        """The events that another process in its container prints, whatever its exit status."""
        exec_ = self.cluster.command("exec", "--namespace", self.namespace, pod, "--", *command)
        done = subprocess.run(exec_, capture_output=True, text=True, timeout=120)
        assert done.stdout, done.stderr
        return events_in(done.stdout)

    def allocate(self, pod, *sizes, prefix=()):
        """For each size in turn, `allocated` or `refused`."""
        events = self.execute(pod, *prefix, *workload("allocate", *sizes))
        return [each["event"] for each in events if each["event"] != "device"]

    def start_held(self, name, node):
        """Starts a notebook on the node, and has it suspended until somebody asks for it to resume."""
        pod = manifests.pod(name, [name], workload("notebook", "64Mi", "--every=0.2"))
        pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
        self.apply(manifests.template(name, "2Gi"), pod)
        self.wait_until_ready(name)
        self.output(name, until="burst")
        self.kubectl("annotate", "pod", name, f"{SUSPEND}=hold")
        self.event(name, "SliceSuspended")

    def bursts(self, pod):
        """How often its notebook has worked, and found its data as it had left it."""
        kinds = [each["event"] for each in events_in(self.kubectl("logs", pod))]
        assert {"failed", "corrupted"}.isdisjoint(kinds), kinds
        return kinds.count("burst")

    def wait_for_burst(self, pod, after):
        wait_for(lambda: self.bursts(pod) > after, f"{pod} to work again")

    def event(self, pod, reason):
        """The message of the pod's event with that reason, once there is one."""
        selector = f"--field-selector=involvedObject.name={pod},reason={reason}"
        return wait_for(lambda: self.get("events", selector), f"a {reason} event on {pod}", 60)[-1]["message"]
