import re
import ssl
from pathlib import Path

import pytest

from gpuslice.sandbox.cluster import Cluster, CommandFailed
from gpuslice.sandbox.control_plane import answers

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def client(plane, authority, identity=None):
    pki = plane.directory / "pki"
    tls = ssl.create_default_context(cafile=pki / f"{authority}.crt")
    if identity:
        tls.load_cert_chain(pki / f"{identity}.crt", pki / f"{identity}.key")
    return tls


def test_the_api_server_answers_no_one_without_credentials(plane):
    assert answers(f"{plane.server}/version", client(plane, "cluster", "admin"))
    assert not answers(f"{plane.server}/version", client(plane, "cluster"))


def test_storage_answers_only_to_its_own_certificate(plane):
    command = Path(f"/proc/{plane.processes.pid('etcd')}/cmdline").read_text()
    url = re.search(r"--listen-client-urls=([^\0]+)", command)[1] + "/version"
    assert answers(url, client(plane, "storage", "etcd"))
    assert not answers(url, client(plane, "storage"))
    assert not answers(url, client(plane, "storage", "admin"))


def test_keys_are_closed_to_other_users(plane):
    for path in (plane.kubeconfig, *plane.directory.glob("pki/*.key")):
        assert path.stat().st_mode & 0o077 == 0, path


def test_a_service_account_has_its_own_rights_and_no_more(plane, namespace):
    account = Cluster(plane.kubeconfig_for(namespace, "default"), plane.programs, plane.cache)
    assert f"system:serviceaccount:{namespace}:default" in account.kubectl("auth", "whoami")
    with pytest.raises(CommandFailed, match="forbidden"):
        account.get("nodes")


def test_the_environment_cannot_send_helm_to_another_cluster(plane, monkeypatch):
    monkeypatch.setenv("HELM_KUBEASUSER", "someone-with-no-rights")
    assert plane.helm("list", "--output=json").strip() == "[]"
