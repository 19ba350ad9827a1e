"""Reads kubeconfigs by kubectl's rules, so that the same file means the same user on the same cluster.

The official Python client is no help here: it ignores impersonation, takes the current context from the last
file instead of the first, and carries on anonymously when a credential plugin fails.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import yaml
from msgspec import field

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Struct
from gpuslice.api.text import printable
from gpuslice.api.validation import is_dns_label
from gpuslice.kube.impersonation import Impersonation

log = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)

# These say nothing of who the user is, or of whom to trust.
_HARMLESS = frozenset(["extensions", "disable-compression", "api-version"])
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Variable(Struct, frozen=True, kw_only=True):
    name: str
    value: str = ""


class Exec(Struct, frozen=True, kw_only=True):
    """A credential plugin, which is a program that prints a token or a certificate."""

    api_version: str
    command: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class AuthProvider(Struct, frozen=True, kw_only=True):
    name: str
    config: dict[str, Any] = field(default_factory=dict)


class Cluster(Struct, frozen=True, kw_only=True, rename="kebab"):
    server: str
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    extensions: tuple[dict[str, Any], ...] = ()


class User(Struct, frozen=True, kw_only=True, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def impersonation(self) -> Impersonation:
        return Impersonation(self.as_user, self.as_uid, self.as_groups, self.as_user_extra)


class Context(Struct, frozen=True, kw_only=True):
    cluster: str
    user: str = ""
    namespace: str = ""


@dataclass(frozen=True)
class Kubeconfig:
    """Holds the entries of one or more files. Each is checked only when it is used."""

    current_context: str
    entries: Mapping[str, Mapping[str, Any]]
    """The entries of each section, which is `context`, `cluster` or `user`, by name."""

    def context(self, name: str | None) -> Context:
        if not (name := name or self.current_context):
            raise BadInput("it has no current-context, and no --context was given")
        context = self._entry("context", name, Context)
        if context.namespace and not is_dns_label(context.namespace):
            raise BadInput(f"context {name}: {context.namespace[:80]!r} cannot be the name of a namespace")
        return context

    def cluster(self, context: Context) -> Cluster:
        self._warn_of_unknown_fields("cluster", context.cluster, Cluster)
        return self._entry("cluster", context.cluster, Cluster)

    def user(self, context: Context) -> User:
        if not context.user:
            return User()
        self._warn_of_unknown_fields("user", context.user, User)
        return self._entry("user", context.user, User)

    def _entry(self, section: str, name: str, struct: type[S]) -> S:
        if name not in self.entries[section]:
            raise BadInput(f"it has no {section} {name}")
        try:
            return msgspec.convert(self.entries[section][name], struct)
        except msgspec.ValidationError as error:
            raise BadInput(f"{section} {name}: {error}") from None

    def _warn_of_unknown_fields(self, section: str, name: str, struct: type[msgspec.Struct]) -> None:
        known = _HARMLESS.union(struct.__struct_encode_fields__)
        for key in sorted(map(str, self.entries[section].get(name, {}).keys() - known)):
            log.warning(
                printable(f"{section} {name} of the kubeconfig has an unknown field {key}: it is ignored")
            )


def read_kubeconfig(paths: Iterable[Path]) -> Kubeconfig:
    """Merges the files. The first that sets the current context, or has an entry of some name, wins."""
    current = ""
    entries: dict[str, dict[str, Any]] = {"context": {}, "cluster": {}, "user": {}}
    for path in paths:
        document = _load(path)
        current = current or str(document.get("current-context", ""))
        for section, merged in entries.items():
            own: dict[str, Any] = {}
            for entry in msgspec.convert(document.get(f"{section}s", []), list[dict[str, Any]]):
                if (name := str(entry.get("name", ""))) in own:
                    raise BadInput(f"two of its {section}s are named {name}")
                own[name] = _anchored(msgspec.convert(entry.get(section, {}), dict[str, Any]), path)
            entries[section] = own | merged
    return Kubeconfig(current, entries)


def _load(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(path.read_bytes())
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"line {line} of {path.name} is not valid YAML") from None
    return msgspec.convert(_without_nulls(document or {}), dict[str, Any])


def _without_nulls(value: Any) -> Any:
    """Drops the nulls that kubectl writes for fields that are not set."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _anchored(entry: dict[str, Any], source: Path) -> dict[str, Any]:
    """Returns the entry with its relative paths taken from the folder of the file that has it."""
    folder = source.absolute().parent
    paths: dict[str, Any] = {key: str(folder / str(entry[key])) for key in _PATHS if entry.get(key)}
    if isinstance(plugin := entry.get("exec"), dict) and os.sep in (command := str(plugin.get("command"))):
        paths["exec"] = plugin | {"command": str(folder / command)}
    return entry | paths
