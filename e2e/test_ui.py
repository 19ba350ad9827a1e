"""`gpuslice ui` in a real browser, against real nodes. The tests share one scene, and one admin's page."""

import csv
import re
import subprocess
import sys
import uuid
from contextlib import closing

import pytest
from playwright.sync_api import expect

from e2e.browser import chromium
from e2e.tenant import IDLE, Tenant, workload
from gpuslice.sandbox import manifests
from tests.ui.running import dead_cluster, ui

MARKUP = "<b>bold</b><img src=x>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def scene(browser, cluster):
    """A team with a queue, a gang that runs and two pods that wait, and a neighbour with no queue."""
    names = [f"e2e-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with Tenant(cluster, names[0]) as team, Tenant(cluster, names[1]) as other:
        queue = {"metadata": {"name": "ui-team"}, "spec": {"namespaces": [team.namespace], "guarantee": 2}}
        queue["spec"]["budget"] = {"gpuHours": 500, "period": "week"}
        cluster.apply({"apiVersion": "gpuslice.dev/v1alpha1", "kind": "GPUQueue", **queue})
        try:
            member = manifests.pod("member", ["small"], workload("allocate", "1Gi", "--hold=inf"))
            member["metadata"]["labels"] = {"gpuslice.dev/gang": "ranks", "gpuslice.dev/gang-size": "1"}
            marked = manifests.pod("marked", ["small"], IDLE)
            marked["metadata"]["annotations"] = {"gpuslice.dev/runtime": MARKUP}
            team.apply(manifests.template("small", "4Gi", 25), member, marked)
            team.submit("huge", memory="900Gi", compute=10)
            team.kubectl("create", "rolebinding", "ann", "--clusterrole=view", "--user=ann")
            other.start("neighbour", memory="1Gi", compute=10)
            team.wait_until_ready("member")
            yield team, other
        finally:
            cluster.kubectl("delete", "gpuqueue", "ui-team")


@pytest.fixture(scope="module")
def address(scene, cluster):
    with ui(cluster.kubeconfig) as printed:
        yield printed


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the security policy is broken, or another host is asked."""
    wrong = []
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.on("pageerror", wrong.append)
        page.on("console", lambda said: "Failed to load" in said.text or wrong.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or wrong.append(sent.url))
        yield page
    assert wrong == []


def test_the_map_shows_use_against_guarantee_and_its_filters_are_in_the_address(page, address):
    page.goto(address)
    slices = page.locator(".row.slice")
    expect(slices.filter(has_text="member")).to_contain_text(re.compile(r"1\.\d / 4.*/ 25%"))
    expect(slices).to_have_count(2)

    page.keyboard.press("/")
    page.keyboard.type("neighb")
    expect(slices).to_have_text([re.compile("neighbour")])
    expect(page.get_by_label("Search")).to_be_focused()
    page.reload()
    expect(slices).to_have_text([re.compile("neighbour")])

    page.get_by_label("Queue").select_option("ui-team")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.get_by_label("Search").fill("")
    expect(slices).to_have_text([re.compile("member")])


def test_a_slice_leads_by_keyboard_to_its_pod_and_its_gang_and_back(page, address):
    page.goto(address)
    page.get_by_role("link", name="member").press("Enter")
    page.get_by_role("link", name="gang/ranks").click()
    expect(page.locator("h1")).to_have_text("gang/ranks")
    page.reload()
    expect(page.get_by_text("It runs on")).to_be_visible()
    expect(page.get_by_text("No advice for gang/ranks")).to_be_visible()
    page.go_back()
    expect(page.locator("h1")).to_have_text("pod/member")


def test_the_queues_say_who_waits_and_why_and_a_users_text_stays_text(page, address):
    page.goto(f"{address}queues")
    expect(page.get_by_role("row").filter(has_text="huge")).to_contain_text("large enough")
    expect(page.get_by_role("row").filter(has_text="marked")).to_contain_text(MARKUP)
    expect(page.get_by_text("of 500 GPU hours a week")).to_be_visible()
    page.get_by_role("link", name="marked").click()
    expect(page.locator("dl")).to_contain_text(MARKUP)
    expect(page.locator("main b, main img")).to_have_count(0)


def test_usage_is_drawn_in_both_themes_and_downloads_as_csv(page, address, scene):
    page.clock.install()
    page.goto(f"{address}usage?since=24h&namespace={scene[0].namespace}")
    row = page.get_by_role("link", name="gang/ranks")  # Among those that waste most.
    for _ in range(60):  # The page asks only every 30 s.
        page.clock.fast_forward(30_000)
        if row.count():
            break
        page.wait_for_timeout(1000)
    held = "Chart.getChart(document.querySelector('canvas.held')).data.datasets"
    light = {each["label"]: each for each in page.evaluate(held)}
    assert len(light["ui-team"]["data"]) == 25 and sum(light["ui-team"]["data"]) > 0
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")

    page.get_by_label("Grouping").select_option("workload")
    expect(page.get_by_text("GPU hours by workload")).to_be_visible()
    with page.expect_download() as saved:
        page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader(saved.value.path().read_text().splitlines())
    assert next(rows)["name"] == "gang/ranks"


def test_a_member_with_the_role_view_sees_their_own_namespace_and_no_other(page, scene, cluster, tmp_path):
    team, other = scene
    (kubeconfig := tmp_path / "kubeconfig").write_text(
        team.kubectl("config", "view", "--minify", "--flatten")
    )
    cluster.kubectl(
        f"--kubeconfig={kubeconfig}", "config", "set-context", "--current", f"--namespace={team.namespace}"
    )
    with ui(kubeconfig, "--as=ann") as address:
        page.goto(address)
        expect(page.locator("#scope")).to_contain_text(team.namespace)
        expect(page.locator(".row.slice")).to_have_text([re.compile("member")])
        page.get_by_role("link", name="Queues").click()
        expect(page.get_by_role("link", name="huge")).to_be_visible()
        page.goto(f"{address}workloads/{other.namespace}/pod/neighbour")
        expect(page.get_by_text("You may not get pods")).to_be_visible()
        expect(page.get_by_text("you may not read the usage").first).to_be_visible()


def test_a_slice_that_a_member_suspends_by_its_label_is_shown_apart_until_it_is_resumed(page, address, scene):
    team, _ = scene
    team.kubectl("create", "rolebinding", "bob", "--clusterrole=edit", "--user=bob")
    as_bob = "-n", team.namespace, "--as=bob", f"--kubeconfig={team.cluster.kubeconfig}"

    def gpuslice(*words):
        done = subprocess.run([sys.executable, "-m", "gpuslice", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "is suspended" in gpuslice("suspend", "--hold", "-l", "gpuslice.dev/gang=ranks", *as_bob)
    page.goto(f"{address}queues")
    page.get_by_role("row").filter(has_text="nothing happens").get_by_role("link", name="1").click()
    expect(page.locator(".row.slice")).to_have_text([re.compile("member.*suspended.*4 GiB, held")])
    expect(page.locator(".tile").filter(has_text="Saved now")).to_contain_text("0.25")
    page.get_by_role("link", name="member").click()
    expect(page.locator("dl")).to_contain_text("gpuslice resume member")
    drain = gpuslice("drain", *team.gpu_of("member"), "--dry-run", as_bob[-1])
    assert "member is still on it, though suspended" in drain

    assert "is running" in gpuslice("resume", "member", *as_bob)
    expect(page.get_by_text("It runs on")).to_be_visible()


def test_it_says_when_the_cluster_does_not_answer_and_when_it_has_itself_stopped(page, tmp_path):
    with dead_cluster(tmp_path) as kubeconfig, ui(kubeconfig) as address:
        page.goto(address)
        expect(page.get_by_role("alert")).to_contain_text("The cluster cannot be reached")
    expect(page.get_by_role("alert")).to_contain_text("gpuslice ui has stopped")
