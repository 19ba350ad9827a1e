"""Loads the address of the API server, whom to trust there, and whom to be.

Whatever a kubeconfig says of these is honoured, or refused with the cause. Nothing falls back to another
identity.
"""

import base64
import ipaddress
import logging
import os
import ssl
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import yaml

from gpuslice.api.errors import BadInput
from gpuslice.kube.credential_plugin import CredentialPlugin
from gpuslice.kube.impersonation import Impersonation
from gpuslice.kube.kubeconfig import Cluster, Kubeconfig, User, read_kubeconfig

log = logging.getLogger(__name__)

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_POD_NAMESPACE = _ACCOUNT / "namespace"
_DEFAULT = "~/.kube/config"

_Authorization = Callable[[], str | None]


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None
    authorization: _Authorization
    """Returns the Authorization header, renewed if need be. It may block on a kubeconfig's exec plugin."""
    impersonation: tuple[tuple[str, str], ...] = ()
    """The headers that every request must carry."""


def load_credentials(
    kubeconfig: Path | str | None, context: str | None, impersonation: Impersonation | None = None
) -> Credentials:
    """Loads the file given, else $KUBECONFIG, else ~/.kube/config, else the pod's service account.

    `impersonation` goes over the kubeconfig's own. It blocks.
    """
    with _opened(kubeconfig, context) as config:
        if config is None:
            user, credentials = User(), _of_the_pod()
        else:
            chosen = config.context(context)
            user = config.user(chosen)
            credentials = _of_the_user(config.cluster(chosen), user)
    return replace(
        credentials, impersonation=(impersonation or Impersonation()).over(user.impersonation).headers()
    )


def default_namespace(kubeconfig: Path | str | None, context: str | None) -> str:
    """Returns the namespace that kubectl would use, for credentials that `load_credentials` has accepted."""
    with _opened(kubeconfig, context) as config:
        if config is None:
            return _POD_NAMESPACE.read_text().strip() if _POD_NAMESPACE.exists() else "default"
        return config.context(context).namespace or "default"


def context_names(kubeconfig: Path | str | None) -> list[str]:
    with _opened(kubeconfig, None) as config:
        return list(config.entries["context"]) if config else []


@contextmanager
def _opened(kubeconfig: Path | str | None, context: str | None) -> Iterator[Kubeconfig | None]:
    """Yields the kubeconfig, or None for the pod's service account, and names it in any error."""
    given = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    names = [given] if kubeconfig else (given or _DEFAULT).split(os.pathsep)
    paths = [path for name in names if name and (path := Path(name).expanduser()).exists()]
    in_a_pod = not (given or paths or context) and "KUBERNETES_SERVICE_HOST" in os.environ
    try:
        if not (paths or in_a_pod):
            raise BadInput("there is no such file")
        yield None if in_a_pod else read_kubeconfig(paths)
    except (BadInput, OSError, ValueError, RecursionError, msgspec.DecodeError, yaml.YAMLError) as error:
        source = "the pod's service account" if in_a_pod else given or _DEFAULT
        raise BadInput(
            f"cannot use {source} to reach a cluster ({error}): correct it, give --kubeconfig, or set "
            "KUBECONFIG"
        ) from error


def _of_the_pod() -> Credentials:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    tls = _trusting((_ACCOUNT / "ca.crt").read_bytes())
    return Credentials(server, tls, None, None, _token_in(_ACCOUNT / "token"))


def _of_the_user(cluster: Cluster, user: User) -> Credentials:
    authority = _content(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )
    tls = _trusting(authority)
    if cluster.insecure_skip_tls_verify:
        if authority:
            raise BadInput("its cluster has both a certificate authority and insecure-skip-tls-verify")
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    server = cluster.server.rstrip("/")
    if urlsplit(server).scheme not in ("http", "https") or not urlsplit(server).hostname:
        raise BadInput(f"its server, {server[:80]!r}, is not an address such as https://HOST:6443")
    credentials = Credentials(server, tls, cluster.tls_server_name or None, _proxy(cluster), lambda: None)
    certificate = _content("client-certificate", user.client_certificate, user.client_certificate_data)
    key = _content("client-key", user.client_key, user.client_key_data)
    authorization = _authorization(user)
    if urlsplit(server).scheme == "http":
        if certificate or authorization or user.exec:
            log.warning("%s is not encrypted, so the kubeconfig's credentials are not sent to it", server)
        return credentials
    if user.exec and not (certificate or authorization):  # That is kubectl's order too.
        plugin = CredentialPlugin(user.exec, cluster)
        issued = plugin.issue()
        certificate, key = issued.client_certificate_data.encode(), issued.client_key_data.encode()
        authorization = (lambda: f"Bearer {plugin.issue().token}") if issued.token else None
    if certificate:
        _present(tls, certificate, key)
    return replace(credentials, authorization=authorization) if authorization else credentials


def _authorization(user: User) -> _Authorization | None:
    if (user.token or user.token_file) and (user.username or user.password):
        raise BadInput("its user has both a token and a password")
    if user.auth_provider and user.exec:
        raise BadInput("its user has both an auth-provider and an exec plugin")
    if user.token_file and (not user.token or Path(user.token_file).exists()):
        return _token_in(Path(user.token_file))
    if user.token:
        return lambda: f"Bearer {user.token.strip()}"
    if user.username or user.password:
        return lambda: "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    if provider := user.auth_provider:
        if provider.name != "oidc":
            raise BadInput(f"kubectl has dropped its auth-provider, {provider.name}, for an exec plugin")
        # To renew it would spend the refresh token, and so log kubectl out.
        if not (token := provider.config.get("id-token")):
            raise BadInput("its auth-provider has no id-token yet, which any kubectl command fetches")
        return lambda: f"Bearer {token}"
    return None


def _token_in(path: Path) -> _Authorization:
    token = path.read_text()
    if not token.strip():
        raise BadInput(f"{path} holds no token")

    def authorization() -> str:
        nonlocal token
        with suppress(OSError):  # Kubelet replaces it, long before the last one ends.
            token = path.read_text() or token
        return f"Bearer {token.strip()}"

    return authorization


def _content(name: str, path: str, data: str) -> bytes:
    if path and data:
        raise BadInput(f"it has both {name} and {name}-data")
    content = Path(path).read_bytes() if path else base64.b64decode(data)
    if (path or data) and not content:
        raise BadInput(f"its {name} is empty")
    return content


def _trusting(authority: bytes) -> ssl.SSLContext:
    """Trusts only this authority or, if there is none, those of the system."""
    tls = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
    # Python 3.13 asks for extensions that many clusters' authorities lack, and that kubectl does without.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def _present(tls: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    if not key:
        raise BadInput("its user has a client certificate but no key")
    with tempfile.TemporaryDirectory() as folder:  # The ssl module reads keys only from files.
        (path := Path(folder) / "client.pem").write_bytes(certificate + b"\n" + key)
        tls.load_cert_chain(path, password="")


def _proxy(cluster: Cluster) -> str | None:
    """Returns the cluster's proxy or else, as kubectl does, HTTPS_PROXY unless NO_PROXY has the server."""
    server, proxies = urlsplit(cluster.server), urllib.request.getproxies_environment()
    proxy = cluster.proxy_url
    if not (proxy or _is_direct(server.hostname or "", server.netloc, proxies.get("no", ""))):
        proxy = proxies.get(server.scheme, "")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    if proxy and (scheme := urlsplit(proxy).scheme) not in ("http", "https"):
        raise BadInput(f"its proxy speaks {scheme}, and gpuslice can use only an http or https proxy")
    return proxy or None


def _is_direct(host: str, host_and_port: str, exceptions: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        for network in ("127.0.0.0/8", "::1", *exceptions.split(",")):
            with suppress(ValueError):
                if address in ipaddress.ip_network(network.strip(), strict=False):
                    return True
    names = {"no": exceptions.replace("*.", ".")}
    return host == "localhost" or bool(urllib.request.proxy_bypass_environment(host_and_port, names))  # type: ignore[attr-defined]
