"""The alerts and the dashboard, as promtool and helm take them."""

import json
import re
import subprocess

import pytest
import typer
import yaml

from gpuslice.cli.main import app
from gpuslice.sandbox import programs
from gpuslice.sandbox.chart import chart_directory
from tests.cluster import skip_if_unavailable
from tests.metrics.prometheus import ALERTS, DASHBOARD, MANUAL, alert_rules, promtool, queries

pytestmark = pytest.mark.cluster

# Three hours of a cluster that is well, a sample a minute.
WELL = {
    'gpuslice_controller_leader{instance="a"}': "1x180",
    'gpuslice_controller_leader{instance="b"}': "0x180",
    "gpuslice_controller_terms_total": "1x60 2x120",
    "gpuslice_webhook_certificate_expiry_timestamp_seconds": f"{120 * 86_400}x180",
    'gpuslice_agent_up{node="n"}': "1x177 0 0 0 0",
    'gpuslice_gpu_out_of_service{node="n",gpu="gpu-0",state="drained",reason="Drained"}': "1x180",
    'gpuslice_prepare_failures_total{node="n",reason="InvalidClaim"}': "0+1x180",
    'gpuslice_prepare_failures_total{node="n",reason="NotReady"}': "0x170 1x10",
    'gpuslice_slice_idle_seconds{namespace="team",claim="c"}': "0+60x180",
    'gpuslice_slice_idle_seconds{namespace="team",claim="asleep"}': "90000+60x180",
    'gpuslice_slice_suspended{namespace="team",claim="asleep"}': "1x180",
    'gpuslice_slice_suspended{namespace="team",claim="c"}': "0x180",
    'gpuslice_suspend_results_total{node="n",result="NotIdle"}': "0+1x180",
    'gpuslice_queue_longest_wake_wait_seconds{queue="q"}': "600x180",
    'gpuslice_queue_guaranteed_gpus{queue="q"}': "8x180",
    'gpuslice_queue_used_gpus{queue="q"}': "2x180",
    'gpuslice_queue_waiting_pods{queue="q",reason="MissingClaim"}': "1x180",
    'gpuslice_queue_valid{queue="q"}': "1x180",
    'gpuslice_api_requests_total{component="controller",code="200"}': "0+100x180",
    'gpuslice_api_requests_total{component="controller",code="409"}': "0+50x180",
    'up{job="gpuslice-node"}': "1x180",
    "gpuslice_usage_saved_timestamp_seconds": "0+60x180",
}
# What makes each alert fire, and no other.
TROUBLES = {
    "GpuSick": ('gpuslice_gpu_out_of_service{node="n",gpu="gpu-1",state="sick",reason="Xid"}', "1x180"),
    "GpusWithheld": ('gpuslice_gpu_out_of_service{node="n",state="withheld",reason="DevicePlugin"}', "1x180"),
    "NodeMisconfigured": (
        'gpuslice_gpu_out_of_service{node="n",state="withheld",reason="RuntimeExposesGPUs"}',
        "1x180",
    ),
    "AgentDown": ('gpuslice_agent_up{node="n"}', "1x170 0x10"),
    "PrepareFailing": ('gpuslice_prepare_failures_total{node="n",reason="Disk"}', "0+1x180"),
    "UnprepareFailing": ('gpuslice_unprepare_failures_total{node="n",reason="Disk"}', "0+1x180"),
    "Breach": ('gpuslice_gpu_breaches{node="n",gpu="gpu-0",reason="ShimBypassed"}', "1x180"),
    "SliceIdle": ('gpuslice_slice_idle_seconds{namespace="team",claim="c"}', "20000+60x180"),
    "SuspendFailing": ('gpuslice_suspend_results_total{node="n",result="CheckpointFailed"}', "0+1x180"),
    "WakeWaiting": ('gpuslice_queue_longest_wake_wait_seconds{queue="q"}', "0+60x180"),
    "NoLeader": ('gpuslice_controller_leader{instance="a"}', "1x170 stale"),
    "LeaderFlapping": ("gpuslice_controller_terms_total", "1x170 2+1x10"),
    "PluginDown": ('gpuslice_plugin_down{node="n"}', "1x180"),
    "CertificateExpiring": ("gpuslice_webhook_certificate_expiry_timestamp_seconds", f"{29 * 86_400}x180"),
    "QueueBelowGuarantee": ('gpuslice_queue_waiting_pods{queue="q",reason="EvictionBlocked"}', "1x180"),
    "QueueInvalid": ('gpuslice_queue_valid{queue="q"}', "0x180"),
    "UsageNotSaved": ("gpuslice_usage_saved_timestamp_seconds", "0+60x150 9000x30"),
    "ApiErrors": ('gpuslice_api_requests_total{component="controller",code="503"}', "0+50x180"),
    "Errors": ('gpuslice_errors_total{component="controller"}', "0+1x180"),
    "NotScraped": ('up{job="gpuslice-node"}', "0x180"),
}


def test_promtool_accepts_every_query(tmp_path):
    rules = [{"record": f"query:{number}", "expr": each} for number, (each, _) in enumerate(queries())]
    (tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "queries.yaml")


def test_each_alert_fires_on_its_trouble_and_on_nothing_else(tmp_path):
    def case(series, firing):
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = [{"labels": f'{{alertname="Gpuslice{name}"}}', "value": 1} for name in firing]
        return {
            "name": "".join(firing) or "all is well",
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "3h", "exp_samples": expected}],
        }

    assert {f"Gpuslice{name}" for name in TROUBLES} == {rule["alert"] for rule in alert_rules()}
    cases = [case(WELL, []), *(case(WELL | dict([trouble]), [name]) for name, trouble in TROUBLES.items())]
    suite = {"rule_files": [str(ALERTS)], "evaluation_interval": "2m", "tests": cases}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    promtool("test", "rules", tmp_path / "suite.yaml")


def test_the_manual_lists_every_alert_with_its_severity():
    listed = re.findall(r"^\| `(Gpuslice\w+)` \| (\w+) \|", MANUAL.read_text(), re.MULTILINE)
    assert dict(listed) == {rule["alert"]: rule["labels"]["severity"] for rule in alert_rules()}


def test_the_commands_that_alerts_advise_are_complete():
    advice = " ".join(rule["annotations"]["description"] for rule in alert_rules())
    # Those that take no words after them are named, and not spelt out.
    commands = re.findall(r"`gpuslice (\w+) ([^`]+)`", re.sub("{{.*?}}", "name", advice))
    assert commands
    for name, words in commands:
        typer.main.get_command(app).commands[name].make_context(name, words.split())


def helm(*settings):
    with skip_if_unavailable():
        command = [programs.kubernetes() / "helm", "template", chart_directory(), "--kube-version=1.35.0"]
    flags = [f"--set={each}" for each in settings]
    return subprocess.run([*command, *flags], capture_output=True, text=True, check=False)


def rendered(*settings):
    done = helm(*settings)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pods(objects):
    keys = ("DaemonSet", "gpuslice-node"), ("Deployment", "gpuslice-controller")
    return [objects[key]["spec"]["template"] for key in keys]


def test_the_chart_installs_the_rules_the_dashboard_and_a_monitor_that_finds_both_kinds_of_pod():
    objects = rendered(*(f"metrics.{each}.enabled=true" for each in ("podMonitor", "alerts", "dashboard")))
    assert objects["PrometheusRule", "gpuslice"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert objects["ConfigMap", "gpuslice-dashboard"]["data"] == {"gpuslice.json": DASHBOARD.read_text()}
    monitor = objects["PodMonitor", "gpuslice"]["spec"]
    for pod in pods(objects):
        container = pod["spec"]["containers"][0]
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert f"--metrics-port={ports[monitor['podMetricsEndpoints'][0]['port']]}" in container["command"]


def test_alerts_are_left_out_by_name_and_with_the_controller():
    settings = "metrics.alerts.enabled=true", "metrics.alerts.disabled={GpusliceSliceIdle}"
    groups = rendered(*settings, "controller.enabled=false")["PrometheusRule", "gpuslice"]["spec"]["groups"]
    names = {rule["alert"] for group in groups for rule in group["rules"]}
    assert "GpusliceGpuSick" in names and not names & {"GpusliceSliceIdle", "GpusliceNoLeader"}


def test_values_from_before_there_were_metrics_serve_them_and_need_no_operator():
    objects = rendered("metrics=null", "log=null", "viewers=null")
    assert not {"PodMonitor", "PrometheusRule"} & {kind for kind, _ in objects}
    assert all("--metrics-port=9400" in pod["spec"]["containers"][0]["command"] for pod in pods(objects))


def test_metrics_can_be_turned_off_and_every_log_made_json():
    for pod in pods(rendered("metrics.enabled=false", "log.format=json")):
        assert "9400" not in json.dumps(pod)
        assert all("--log-format=json" in each["command"] for each in pod["spec"]["containers"])


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("metrics.alerts.enabled=true,metrics.alerts.disabled={GpusliceTypo}", "GpusliceTypo"),
        ("metrics.enabled=false,metrics.podMonitor.enabled=true", "metrics.enabled"),
    ],
)
def test_values_that_would_do_nothing_are_refused(setting, said):
    assert said in helm(setting).stderr
