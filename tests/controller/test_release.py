"""The controller under real Helm: its certificate, being turned off, and being removed. No pod runs."""

import asyncio
import json
import ssl
from datetime import timedelta

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.api.names import GATE
from gpuslice.cli.main import app
from gpuslice.controller import cleanup
from gpuslice.controller.webhook import certificate
from gpuslice.kube.client import connect
from gpuslice.kube.kinds import CLAIMS
from gpuslice.sandbox import chart
from gpuslice.sandbox.chart import CONTROLLER, NAMESPACE, RELEASE
from tests.controller.in_process import leader_in_process
from tests.controller.manifests import claim, pod, request, template
from tests.kube.proxy import proxy_to

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

HOST = f"gpuslice-webhook.{NAMESPACE}.svc"
OURS = [{"name": GATE}]
ADMISSION_KINDS = (
    "validatingadmissionpolicies,validatingadmissionpolicybindings,mutatingwebhookconfigurations"
)


@pytest.fixture(scope="module")
def installed(plane):
    """Installs the chart for the tests that leave it installed, which come first."""
    chart.install(plane, "1xL4")


def helm(plane, *args):
    return plane.helm(*args, "--namespace", NAMESPACE)


def upgrade(plane, *flags):
    helm(plane, "upgrade", RELEASE, chart.chart_directory(), "--reuse-values", "--no-hooks", *flags)


@pytest.mark.parametrize("flaw", ["expiring", "wrong name", "garbage"])
async def test_a_poor_certificate_is_replaced_and_the_one_before_stays_trusted(plane, installed, flaw):
    year = timedelta(days=365)
    old = {
        "expiring": certificate.issue(HOST, timedelta(days=5)),
        "wrong name": certificate.issue("elsewhere.example", year),
        "garbage": {"tls.crt": b"not a certificate\n", "tls.key": b"nor a key"},
    }[flaw]
    async with connect(plane.kubeconfig_for(NAMESPACE, CONTROLLER)) as client:

        async def after_refresh():
            await certificate.Certificate(client, NAMESPACE, None).refresh()
            secret = await client.get(certificate.SECRETS, "gpuslice-webhook", NAMESPACE)
            webhook, *_ = (await client.get(certificate.WEBHOOKS, "gpuslice")).webhooks
            return secret.data["tls.crt"], webhook.client_config.ca_bundle

        await client.patch(certificate.SECRETS, "gpuslice-webhook", {"data": old}, NAMESPACE)
        new, bundle = await after_refresh()
        assert new != old["tls.crt"]
        assert bundle == new + old["tls.crt"]
        assert await after_refresh() == (new, bundle), "a second replica serves the same one"


async def served_by(replica):
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", ssl=replica.tls) as server:
        return (await asyncio.to_thread(ssl.get_server_certificate, server.sockets[0].getsockname())).encode()


async def test_a_renewal_leaves_no_gap_on_either_replica_and_an_upgrade_keeps_it(
    plane, installed, monkeypatch
):
    async with connect(plane.kubeconfig_for(NAMESPACE, CONTROLLER)) as client:

        async def published():
            webhooks = (await client.get(certificate.WEBHOOKS, "gpuslice")).webhooks
            (bundle,) = {each.client_config.ca_bundle for each in webhooks}
            return bundle

        replicas = [certificate.Certificate(client, NAMESPACE, None) for _ in range(2)]
        for replica in replicas:
            await replica.refresh()
        first, bundles = replicas[0].expires, [await published()]
        monkeypatch.setattr(certificate, "_RENEW_WITHIN", timedelta(days=400))
        monkeypatch.setattr(certificate, "_LIFETIME", timedelta(days=800))
        for replica in replicas * 2:
            await replica.refresh()
            bundles.append(await published())
            for each in replicas:
                for bundle in bundles[-2:]:  # An API server may not have heard of the latest yet.
                    assert await served_by(each) in bundle
        assert replicas[0].expires == replicas[1].expires > first

        secret = await client.get(certificate.SECRETS, "gpuslice-webhook", NAMESPACE)
        upgrade(plane, "--set=controller.replicas=3")
        assert await published() == bundles[-1]
        assert (await client.get(certificate.SECRETS, "gpuslice-webhook", NAMESPACE)).data == secret.data


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(cleanup, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(cleanup, "_NODES_SECONDS", 0.1)


def run(kubeconfig, *flags):
    return CliRunner().invoke(app, ["cleanup", f"--kubeconfig={kubeconfig}", *flags])


def hook(plane, event):
    """Gives the hook's account its rights, and returns the arguments of its Job, if it runs at that event."""
    hooks = [each for each in yaml.safe_load_all(helm(plane, "get", "hooks", RELEASE)) if each]
    hooks = [each for each in hooks if event in each["metadata"]["annotations"]["helm.sh/hook"].split(",")]
    plane.apply(*(each for each in hooks if each["kind"] != "Job"))
    jobs = [each["spec"]["template"]["spec"] for each in hooks if each["kind"] == "Job"]
    return jobs and jobs[0]["containers"][0]["command"][2:]


def leave_behind(plane, tenant):
    """Leaves a pod that runs, one that is allocated behind its gate, and one that also has another gate."""

    def stall_the_gate(client):
        patch = client.patch

        async def stalling(kind, name, *args, **options):
            await (asyncio.Future() if name == "half-written" and kind.name == "Pod" else asyncio.sleep(0))
            return await patch(kind, name, *args, **options)

        client.patch = stalling

    with leader_in_process(plane.kubeconfig_for(NAMESPACE, CONTROLLER), stall_the_gate):
        for name, gates in {"runs": OURS, "half-written": OURS, "held": [{"name": "other"}, *OURS]}.items():
            tenant.apply(claim(name, request(memory="1Gi")), pod(name, claims=[name], schedulingGates=gates))
        tenant.running(1)
        tenant.until(lambda: tenant.results("half-written"), "an allocation")


def test_nothing_is_cleaned_up_while_the_controller_is_installed(plane, installed):
    refusal = run(plane.kubeconfig, "--namespace=elsewhere")
    assert (refusal.exit_code, f"still installed in namespace {NAMESPACE}" in refusal.stderr) == (1, True)
    assert plane.get("validatingadmissionpolicy", "gpuslice-fence")
    assert not hook(plane, "post-upgrade"), "an ordinary upgrade runs no Job"
    preview = run(plane.kubeconfig, "--dry-run")
    assert (preview.exit_code, "No pod holds" in preview.stdout) == (0, True)


def test_with_the_controller_turned_off_kube_scheduler_gets_every_waiting_pod(
    plane, installed, tenant, add_hollow_nodes
):
    add_hollow_nodes(gpus="1xL4")
    leave_behind(plane, tenant)
    kept = tenant.results("runs")
    suspend_behind_its_back(plane, tenant, "runs")
    upgrade(plane, "--set=controller.enabled=false")
    flags = hook(plane, "post-upgrade")
    done = run(plane.kubeconfig_for(NAMESPACE, "gpuslice-cleanup"), *flags)

    assert (done.exit_code, "hold gpuslice claims" in done.stdout) == (0, False), done.output
    assert f"suspended:\n  {tenant.namespace}/runs\nEach resumes" in done.stdout
    (entry,) = tenant.get("resourceclaim", "runs")["status"]["devices"]
    assert {"suspension", "watchIdle", "activity"}.isdisjoint(entry["data"])
    assert tenant.get("pod", "held")["spec"]["schedulingGates"] == [{"name": "other"}]
    tenant.apply(template("new", request(memory="1Gi")), pod("new", "new"))
    assert set(tenant.all_bound(3)) == {"runs", "half-written", "new"}
    assert tenant.results("runs") == kept
    upgrade(plane, "--set=controller.enabled=true")


def suspend_behind_its_back(plane, tenant, name):
    """Leaves a claim's status as a controller and a node would, had they suspended it."""
    (result,) = tenant.get("resourceclaim", name)["status"]["allocation"]["devices"]["results"]
    size = {"memory": 1 << 30, "compute": 1}
    data = {"kind": "SliceGrant", "generation": 1, "figures": size, "before": size, "watchIdle": 60}
    data |= {"suspension": {"cause": "Held", "since": 1}, "activity": {"suspended": True}}
    entry = {key: result[key] for key in ("driver", "pool", "device", "shareID")} | {"data": data}

    async def write():
        async with connect(plane.kubeconfig_for(NAMESPACE, CONTROLLER)) as client:
            change = {"status": {"devices": [entry]}}
            await client.patch(CLAIMS, name, change, tenant.namespace, subresource="status")

    asyncio.run(write())


def test_an_uninstall_leaves_no_gate_no_admission_policy_and_no_webhook_and_warns_of_live_claims(
    plane, installed, tenant, add_hollow_nodes
):
    add_hollow_nodes(gpus="1xL4")
    leave_behind(plane, tenant)
    runs = f"{tenant.namespace}/runs"
    preview = run(plane.kubeconfig, "--dry-run", "--json")
    assert (preview.exit_code, json.loads(preview.stdout)["live"]) == (1, {runs: [runs]})
    assert tenant.gated("half-written")

    flags, account = hook(plane, "pre-delete"), plane.kubeconfig_for(NAMESPACE, "gpuslice-cleanup")
    assert run(account, *flags).output == "" and plane.get("daemonsets", "--namespace", NAMESPACE)
    suspend_behind_its_back(plane, tenant, "runs")
    assert f"suspended:\n  {runs}\nTheir nodes could not" in run(account, *flags).stdout
    left = plane.get("daemonsets", "--namespace", NAMESPACE)
    assert all("deletionTimestamp" in each["metadata"] for each in left)

    def gate_one_more(call):
        if call.is_write and call.path.endswith("/pods/half-written"):
            tenant.apply(pod("in-between", schedulingGates=OURS))
        return call.forward()

    flags = hook(plane, "post-delete")
    helm(plane, "uninstall", RELEASE, "--no-hooks")
    with proxy_to(plane, NAMESPACE, "gpuslice-cleanup") as proxy:
        proxy.fault = gate_one_more
        done = run(proxy.kubeconfig, *flags)

    assert done.exit_code == 0, done.output
    assert f"WARNING: these pods hold gpuslice claims:\n  {runs}\nWithout the plugin" in done.stdout
    (warning,) = tenant.get("events", fieldSelector="reason=DriverRemoved")
    assert warning["involvedObject"]["uid"] == tenant.get("pod", "runs")["metadata"]["uid"]
    assert not any(map(tenant.gated, ("half-written", "held", "in-between")))
    assert not tenant.results("half-written")
    assert not plane.get(f"{ADMISSION_KINDS},resourceslices,leases", "--namespace", NAMESPACE)
    # The fixture then shows that no finalizer keeps a claim.


def test_by_hand_it_removes_what_outlived_the_namespace_and_names_what_it_could_not_change(plane, tenant):
    helm(plane, "uninstall", RELEASE, "--no-hooks", "--ignore-not-found")
    chart.install_without_pods(plane)
    tenant.apply(pod("stuck", schedulingGates=OURS), pod("sound", schedulingGates=OURS))
    account = f"--serviceaccount={tenant.namespace}:default"
    plane.kubectl("create", "clusterrolebinding", "by-hand", "--clusterrole=cluster-admin", account)
    with proxy_to(plane, tenant.namespace, "default") as proxy:
        proxy.fault = lambda call: call.throttle() if call.path.endswith("/stuck") else call.forward()
        done = run(proxy.kubeconfig)
    assert (done.exit_code, done.stderr.count("pods/stuck")) == (1, 1)
    assert (tenant.gated("stuck"), tenant.gated("sound")) == (True, False)
    assert not plane.get(ADMISSION_KINDS)

    assert run(plane.kubeconfig).exit_code == 0
    assert not tenant.gated("stuck")
