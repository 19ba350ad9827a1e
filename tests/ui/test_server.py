"""Who may read the page, and what it says when there is no cluster."""

import http.client
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.cli.running import gpuslice
from tests.ui.running import dead_cluster, ui

pytestmark = pytest.mark.oldest
PATHS = ["", "queues", "usage", "usage.csv", "workloads/a/job/b", "api/map", "assets/app.js"]
VIEWS = ["api/map", "api/queues", "api/usage", "api/advice", "api/workload?namespace=a&workload=pod/b"]


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with dead_cluster(tmp_path_factory.mktemp("ui")) as path:
        yield path


@pytest.fixture(scope="module")
def address(kubeconfig):
    with ui(kubeconfig, "-A") as printed:
        yield urlsplit(printed)


def ask(address, path, method="GET", **headers):
    """A path that does not begin with a slash follows the secret."""
    with closing(http.client.HTTPConnection(address.hostname, address.port, timeout=30)) as connection:
        connection.request(method, path if path.startswith("/") else address.path + path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(), reply.headers


def test_it_listens_on_loopback_with_a_new_secret_each_time(address, kubeconfig):
    assert address.hostname == "127.0.0.1" and len(address.path) > 22
    with ui(kubeconfig) as other:
        assert urlsplit(other).path != address.path


@pytest.mark.parametrize("path", PATHS)
def test_nothing_is_served_without_the_whole_secret(address, path):
    for start in ("/", "//", address.path[:-2] + "/", address.path[:-1] + "x/", "/%ff/"):
        status, text, _ = ask(address, start + path)
        assert status == 403 and address.path[1:-1] not in text


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:8000", 200), ("example.test", 403), ("localhost.example.test", 403), ("", 403)],
)
def test_a_request_for_another_name_is_refused_even_with_the_secret(address, host, status):
    assert ask(address, "", Host=host)[0] == status


@pytest.mark.parametrize("path", [*PATHS, "/", "nothing"])
def test_no_reply_may_be_kept_or_used_by_another_site(address, path):
    headers = ask(address, path, Origin="http://example.test")[2]
    assert (headers["Cache-Control"], headers["Referrer-Policy"]) == ("no-store", "no-referrer")
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert not {"Set-Cookie", "Access-Control-Allow-Origin"} & set(headers)


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_it_only_reads(address, method):
    assert ask(address, "api/map", method)[0] == 405


def test_every_file_that_the_page_loads_is_in_the_package_and_no_other_is_served(address):
    wanted, seen = set(re.findall(r'"/[\w-]+/(assets/[^"]+)"', ask(address, "")[1])), set()
    while wanted:
        status, text, _ = ask(address, path := wanted.pop())
        assert status == 200, path
        seen.add(path)
        wanted |= {f"assets/{name}" for name in re.findall(r'from "\./([^"]+)"', text)} - seen
    assert {"assets/vendor/chart.umd.min.js", "assets/charts.js"} <= seen
    assert ask(address, "assets/../server.py")[0] == ask(address, "assets/..%2fserver.py")[0] == 404


@pytest.mark.slow
def test_each_view_says_so_when_the_cluster_takes_its_connection_and_stays_silent(tmp_path):
    with (
        dead_cluster(tmp_path, silent=True) as kubeconfig,
        ui(kubeconfig) as printed,
        ThreadPoolExecutor(5) as pool,
    ):
        replies = list(pool.map(lambda path: ask(urlsplit(printed), path)[:2], VIEWS))
    assert replies == [(503, "the API server has not answered for 5 s")] * len(VIEWS)


@pytest.mark.parametrize("path", VIEWS)
def test_each_view_says_that_the_cluster_does_not_answer(address, path):
    status, text, _ = ask(address, path)
    assert status == 503 and "no answer from the API server" in text and "SSLContext" not in text


@pytest.mark.parametrize(
    ("path", "told"),
    [
        ("api/map?page=x", "page"),
        ("api/map?show=all", "show"),
        ("api/usage?since=yesterday", "neither a duration nor a time"),
        ("usage.csv?by=teams", "cannot be grouped"),
        ("api/usage?namespace=../x", "name of a namespace"),
        ("api/workload?namespace=a/b&workload=job/x", "name of a namespace"),
        ("api/workload?namespace=a&workload=x", "KIND/NAME"),
    ],
)
def test_a_mistake_in_an_address_is_named_before_the_cluster_is_asked(address, path, told):
    status, text, _ = ask(address, path)
    assert status == 400 and told in text


def test_a_port_that_is_taken_is_named(kubeconfig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ran = gpuslice("ui", "--port", port, "--kubeconfig", kubeconfig)
    assert (ran.status, ran.out) == (1, "") and f"port {port}" in ran.err
