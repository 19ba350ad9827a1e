"""A kubeconfig means to gpuslice what it means to kubectl, as the real API server sees the two."""

import base64
import json
import os
import subprocess
import sys

import pytest
import typer

from gpuslice.api.errors import GpusliceError
from gpuslice.cli import impersonation
from gpuslice.cli.main import app
from gpuslice.kube import credentials
from gpuslice.kube.client import connect
from gpuslice.kube.kubeconfig import Cluster
from gpuslice.sandbox.pki import Authority
from tests.cli.running import completions, gpuslice
from tests.controller.manifests import claim, pod, request
from tests.kube.proxy import proxy_to

pytestmark = pytest.mark.cluster

EXEC_API = "client.authentication.k8s.io/v1"
ADMIN = {"client-certificate": "admin.crt", "client-key": "admin.key"}
REFUSED = "refused"


def plugin(command="./plugin", *args, **more):
    return {
        "exec": {"apiVersion": EXEC_API, "command": command, "args": args, "interactiveMode": "Never"} | more
    }


# For each: the user's entry, changes to the cluster's, flags, and who that is. {one} and {two} are tokens.
CASES = {
    "as": (ADMIN | {"as": "ann"}, {}, {}, "ann"),
    "as, with all its parts": (
        ADMIN
        | {"as": "ann", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.io/k": ["1", "2"]}},
        {},
        {},
        "ann",
    ),
    "flags": (ADMIN, {}, {"as": "bo", "as-uid": "8", "as-group": ["c", "d"]}, "bo"),
    "a flag replaces only its own field": (ADMIN | {"as": "ann", "as-groups": ["a"]}, {}, {"as": "bo"}, "bo"),
    "groups replace groups": (ADMIN | {"as": "ann", "as-groups": ["a"]}, {}, {"as-group": ["c"]}, "ann"),
    "groups without a user": (ADMIN | {"as-groups": ["a"]}, {}, {}, REFUSED),
    "a uid without a user": (ADMIN, {}, {"as-uid": "8"}, REFUSED),
    "as, without the right to": ({"token": "{one}", "as": "ann"}, {}, {}, REFUSED),
    "empty fields": (ADMIN | {"as-user-extra": {}, "as-groups": None, "token": ""}, {}, {}, "admin"),
    "a token file that ends in a newline": ({"tokenFile": "two.token"}, {}, {}, "two"),
    "a token file outranks a token": ({"token": "{one}", "tokenFile": "two.token"}, {}, {}, "two"),
    "a token file that is missing": (ADMIN | {"tokenFile": "gone"}, {}, {}, REFUSED),
    "a token and a password": ({"token": "{one}", "username": "u", "password": "p"}, {}, {}, REFUSED),
    "a certificate without its key": ({"client-certificate": "admin.crt"}, {}, {}, REFUSED),
    "a plugin's token": (plugin("./plugin", "token.json"), {}, {}, "two"),
    "a plugin's certificate": (plugin("./plugin", "certificate.json") | {"as": "ann"}, {}, {}, "ann"),
    "a plugin that fails": (plugin("./plugin", "gone.json"), {}, {}, REFUSED),
    "a plugin that is not installed": (plugin("./gone"), {}, {}, REFUSED),
    "a token outranks a plugin": (plugin("./plugin", "token.json") | {"token": "{one}"}, {}, {}, "one"),
    "an auth-provider that kubectl has dropped": (
        ADMIN | {"auth-provider": {"name": "azure"}},
        {},
        {},
        REFUSED,
    ),
    "another authority": (ADMIN, {"certificate-authority": "other/other.crt"}, {}, REFUSED),
    "another server name": (ADMIN, {"tls-server-name": "not-the-server"}, {}, REFUSED),
    "no verification": (ADMIN, {"certificate-authority": "", "insecure-skip-tls-verify": True}, {}, "admin"),
    "no verification, and an authority": (ADMIN, {"insecure-skip-tls-verify": True}, {}, REFUSED),
    "false as text": (ADMIN, {"certificate-authority": "", "insecure-skip-tls-verify": "false"}, {}, REFUSED),
}
# Each command that reaches a cluster, with enough to make it do so.
ARGUMENTS = {
    "why": ["p"],
    "resize": ["p", "--compute=5"],
    "suspend": ["p"],
    "resume": ["p"],
    "rebalance": ["g", "--auto"],
    "drain": ["n", "gpu-0"],
    "cleanup": ["--dry-run"],
    "check": ["{folder}/claim.json"],
    "convert": ["{folder}/pod.json"],
}


@pytest.fixture(scope="module")
def plane(start_plane):
    return start_plane(scheduler=False)


@pytest.fixture(scope="module")
def write(plane, tmp_path_factory):
    """Returns a function that writes a kubeconfig, beside the files that the cases name."""
    folder, tokens = tmp_path_factory.mktemp("kube"), {}
    for name in ("one", "two"):
        plane.kubectl("create", "serviceaccount", name)
        tokens[name] = plane.kubectl("create", "token", name).strip()
    certificate, key = plane.authority.issue("an-admin", user="admin", group="system:masters")
    Authority(folder / "other", "other")
    issued = {
        "token.json": {"token": tokens["two"]},
        "certificate.json": {
            "clientCertificateData": certificate.read_text(),
            "clientKeyData": key.read_text(),
        },
        "expiring.json": {"token": tokens["two"], "expirationTimestamp": "2020-01-01T00:00:00Z"},
    }
    files = {
        "admin.crt": certificate.read_text(),
        "admin.key": key.read_text(),
        "ca.crt": plane.authority.certificate.read_text(),
        "two.token": tokens["two"] + "\n",
        "plugin": f'#!/bin/sh\ncd {folder}\necho "$KUBERNETES_EXEC_INFO" >> runs\ncat "$1"\n',
    } | {
        name: json.dumps({"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status})
        for name, status in issued.items()
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "plugin").chmod(0o700)

    def write(user, cluster=None, name="config"):
        cluster = {"server": plane.server, "certificate-authority": "ca.crt"} | (cluster or {})
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        text = json.dumps(config).replace("{one}", tokens["one"])
        (folder / name).write_text(text)
        return folder / name

    return write


def described(user):
    """Leaves out what differs from one request to the next."""
    extra = {key: value for key, value in user.get("extra", {}).items() if "kubernetes.io" not in key}
    return user["username"].rpartition(":")[2], user.get("uid"), sorted(user["groups"]), extra


async def who_we_are(path=None, flags=None):
    given = {"as_user" if key == "as" else key.replace("-", "_"): each for key, each in (flags or {}).items()}
    try:
        async with connect(path, None, impersonation.asked_for(given)) as client:
            review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
            reply = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
    except GpusliceError as error:
        assert "system:anonymous" not in str(error)
        return (REFUSED,)
    return described(json.loads(reply)["status"]["userInfo"])


def who_kubectl_is(plane, paths, flags=None):
    words = [
        f"--{key}={each}"
        for key, value in (flags or {}).items()
        for each in (value if isinstance(value, list) else [value])
    ]
    command = [plane.programs / "kubectl", "--cache-dir", plane.cache, "auth", "whoami", "-o=json", *words]
    done = subprocess.run(
        command, env={"KUBECONFIG": str(paths)}, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return (REFUSED,) if done.returncode else described(json.loads(done.stdout)["status"]["userInfo"])


@pytest.mark.parametrize(("user", "cluster", "flags", "who"), CASES.values(), ids=CASES)
async def test_we_are_who_kubectl_is(plane, write, user, cluster, flags, who):
    path = write(user, cluster)
    ours = await who_we_are(path, flags)
    assert ours == who_kubectl_is(plane, path, flags)
    assert ours[0] == who


async def test_the_first_of_several_files_sets_the_context(plane, write, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    paths = [
        tmp_path / "gone",
        tmp_path / "empty",
        write({"token": "{one}"}, name="a"),
        write(ADMIN, name="b"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert await who_we_are() == who_kubectl_is(plane, os.environ["KUBECONFIG"])
    assert (await who_we_are())[0] == "one"


async def test_in_a_pod_the_users_own_kubeconfig_outranks_the_service_account(plane, tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    plane.authority.kubeconfig(tmp_path / ".kube" / "config", plane.server, "ann")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setattr(credentials, "_ACCOUNT", tmp_path)
    variables = {"HOME": tmp_path, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    for name, value in (variables | {"KUBERNETES_SERVICE_PORT": plane.server.rpartition(":")[2]}).items():
        monkeypatch.setenv(name, str(value))
    assert (await who_we_are())[0] == "ann"


@pytest.mark.parametrize(("reply", "runs"), [("token.json", 1), ("expiring.json", 3)])
def test_a_plugin_is_told_of_the_cluster_and_runs_again_only_when_its_token_expires(
    plane, write, reply, runs
):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "ours"}}
    path = write(plugin("./plugin", reply, provideClusterInfo=True), {"extensions": [extension]})
    (path.parent / "runs").write_text("")
    loaded = credentials.load_credentials(path, None)
    assert loaded.authorization() == loaded.authorization()
    told = (path.parent / "runs").read_text().splitlines()
    assert len(told) == runs
    assert json.loads(told[0])["spec"]["cluster"] == {
        "server": plane.server,
        "certificate-authority-data": base64.b64encode(plane.authority.certificate.read_bytes()).decode(),
        "config": {"audience": "ours"},
    }


@pytest.mark.parametrize(
    ("user", "cluster", "flags", "words"),
    [
        ({"token": "{one}"}, {}, ["--as=ann"], 'cannot impersonate resource "users"'),
        (ADMIN, {}, ["--as="], "--as is empty"),
        (ADMIN, {}, ["--as=ann\nImpersonate-Group: x"], "cannot be impersonated"),
        (ADMIN, {}, ["--as-group=a"], "give --as"),
        (ADMIN, {}, ["--as=ann", "--as-user-extra=k"], "write KEY=VALUE"),
        (ADMIN | {"as-groups": "a", "as": "ann"}, {}, [], "`$.as-groups`"),
        (plugin("./gone", installHint="brew install it"), {}, [], "brew install it"),
        (ADMIN, {"proxy-url": "socks5://{server}"}, [], "only an http or https proxy"),
    ],
)
def test_what_cannot_be_honoured_is_named(plane, write, user, cluster, flags, words):
    cluster = {key: each.format(server=plane.server.partition("//")[2]) for key, each in cluster.items()}
    ran = gpuslice("--kubeconfig", write(user, cluster), *flags, "queues")
    assert (ran.status in (1, 2), ran.out) == (True, "")
    assert words in ran.err


def test_an_unknown_field_and_credentials_for_an_unencrypted_server_are_not_dropped_silently(plane, write):
    path = write({"token": "{one}", "as-group": ["a"]}, {"server": plane.server.replace("https", "http")})
    program = (
        f"import gpuslice.kube.credentials as c; print(c.load_credentials('{path}', None).authorization())"
    )
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "None\n"
    assert "unknown field as-group" in done.stderr and "credentials are not sent" in done.stderr


def test_a_broken_file_is_not_quoted(tmp_path):
    (tmp_path / "config").write_text("users:\n- user: {token: s3cret: x}\n")
    ran = gpuslice("queues", "--kubeconfig", tmp_path / "config")
    assert "line 2 of config" in ran.err and "s3cret" not in ran.err


def test_every_request_of_every_command_is_made_as_the_user_given(plane, tmp_path):
    (tmp_path / "claim.json").write_text(json.dumps(claim("c", request())))
    half, old_style = {"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem-percentage": 50}}, pod("p")
    old_style["spec"]["containers"][0]["resources"] = half  # A percentage needs the cluster's GPU sizes.
    (tmp_path / "pod.json").write_text(json.dumps(old_style))
    plane.kubectl(
        "create",
        "clusterrolebinding",
        "all",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:default",
    )
    commands = typer.main.get_command(app).commands
    names = [name for name, each in commands.items() if any("--context" in its.opts for its in each.params)]
    assert {"why", "top", "check"} <= set(names)
    with proxy_to(plane, "default", "default") as proxy:

        def identities():
            calls, proxy.calls = proxy.calls, []
            headers = (call.request.headers for call in calls)
            return {(each.get("Impersonate-User"), *each.getall("Impersonate-Group", ())) for each in headers}

        flags = ("--kubeconfig", proxy.kubeconfig, "--as", "ann", "--as-group=a", "--as-group", "b")
        for name in set(names) - {"ui"}:  # It never ends, so e2e/test_ui.py tries it with --as.
            gpuslice(
                *flags,
                name,
                *(each.format(folder=tmp_path) for each in ARGUMENTS.get(name, ())),
            )
            assert identities() == {("ann", "a", "b")}, name
        completions(*flags, "why", "")
        assert identities() == {("ann", "a", "b")}
        gpuslice("queues", "--kubeconfig", proxy.kubeconfig)
        assert identities() == {(None,)}


def test_work_in_no_queue_is_unknown_and_not_zero_where_nothing_counts_it(plane):
    report = gpuslice("queues", "--json", "--kubeconfig", plane.kubeconfig).json
    assert report["unqueued"] is None and "work in no queue is not counted" in report["notes"][0]


@pytest.mark.parametrize(
    ("host", "exceptions", "is_proxied"),
    [
        ("api.example", "", True),
        ("api.example", "other.example,.example", False),
        ("192.0.2.1", "198.51.100.0/24", True),
        ("192.0.2.1", "other.example, 192.0.2.0/24", False),
        ("127.0.0.1", "", False),
    ],
)
def test_the_environments_proxy_is_chosen_as_kubectl_chooses_it(monkeypatch, host, exceptions, is_proxied):
    """This only makes the choice, and connects to nothing."""
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", exceptions)
    chosen = credentials._proxy(Cluster(server=f"https://{host}:6443"))
    assert chosen == ("http://proxy.example:3128" if is_proxied else None)
