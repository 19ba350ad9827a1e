"""IP addresses, CIDRs and URLs, which the attributes of a network device may hold."""

import ipaddress
import re
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import parse_qs, quote, unquote

from gpuslice.cel.errors import Failure, shown
from gpuslice.cel.library.overloads import declare, function, succeeds
from gpuslice.cel.values import Opaque, Value


class Ip(Opaque, frozen=True):
    kind = "ip"
    address: IPv4Address | IPv6Address


class Cidr(Opaque, frozen=True):
    """Keeps the bits of its address beyond the prefix, until it is masked."""

    kind = "cidr"
    address: IPv4Address | IPv6Address
    bits: int

    def first(self, address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
        spare = max(address.max_prefixlen - self.bits, 0)
        return type(address)(int(address) >> spare << spare)


class Url(Opaque, frozen=True):
    kind = "url"
    scheme: str
    user: str
    host: str
    path: str
    query: str
    fragment: str


def _parsing(*arguments: Value) -> int:
    return 30 + sum(len(each) for each in arguments if isinstance(each, str))


@function("ip", "string -> ip", cost=_parsing)
def _read_ip(text: str) -> Ip:
    try:
        address = ipaddress.ip_address(text[:100])
    except ValueError:
        raise Failure(f"{shown(text)} is not an IP address") from None
    if isinstance(address, IPv6Address) and (address.scope_id or address.ipv4_mapped):
        raise Failure(f"{shown(text)} has a zone or is IPv4 mapped to IPv6: write the plain address")
    return Ip(address)


@function("cidr", "string -> cidr", cost=_parsing)
def _read_cidr(text: str) -> Cidr:
    host, _, bits = text.rpartition("/")
    if not re.fullmatch(r"0|[1-9][0-9]{0,2}", bits) or int(bits) > (128 if ":" in host else 32):
        raise Failure(f'{shown(text)} is not a CIDR: write it as in "10.0.0.0/8"')
    return Cidr(_read_ip(host).address, int(bits))


@function(".containsIP", "cidr, ip -> bool; cidr, string -> bool", cost=_parsing)
def _contains_ip(cidr: Cidr, ip: Ip | str) -> bool:
    return cidr.first((ip if isinstance(ip, Ip) else _read_ip(ip)).address) == cidr.first(cidr.address)


@function(".containsCIDR", "cidr, cidr -> bool; cidr, string -> bool", cost=_parsing)
def _contains_cidr(cidr: Cidr, other: Cidr | str) -> bool:
    inner = other if isinstance(other, Cidr) else _read_cidr(other)
    return cidr.bits <= inner.bits and _contains_ip(cidr, Ip(inner.address))


def _link_local_multicast(address: IPv4Address | IPv6Address) -> bool:
    packed = address.packed
    return packed[:3] == b"\xe0\0\0" if address.version == 4 else packed[0] == 0xFF and packed[1] & 0xF == 2


def _global_unicast(address: IPv4Address | IPv6Address) -> bool:
    special = address.is_unspecified or address.is_loopback or address.is_multicast or address.is_link_local
    return not special and address.packed != b"\xff" * 4


def _declare_test(name: str, test: Callable[[IPv4Address | IPv6Address], bool]) -> None:
    declare(name, "ip -> bool", lambda ip: test(ip.address), cost=_parsing)


_declare_test(".isUnspecified", lambda address: address.is_unspecified)
_declare_test(".isLoopback", lambda address: address.is_loopback)
_declare_test(".isLinkLocalUnicast", lambda address: address.is_link_local)
_declare_test(".isLinkLocalMulticast", _link_local_multicast)
_declare_test(".isGlobalUnicast", _global_unicast)
declare("isIP", "string -> bool", succeeds(_read_ip), cost=_parsing)
declare("isCIDR", "string -> bool", succeeds(_read_cidr), cost=_parsing)
declare("ip.isCanonical", "string -> bool", lambda text: str(_read_ip(text).address) == text, cost=_parsing)
declare(".family", "ip -> int", lambda ip: ip.address.version)
declare(".ip", "cidr -> ip", lambda cidr: Ip(cidr.address))
declare(".masked", "cidr -> cidr", lambda cidr: Cidr(cidr.first(cidr.address), cidr.bits))
declare(".prefixLength", "cidr -> int", lambda cidr: cidr.bits)
declare("string", "ip -> string", lambda ip: str(ip.address), cost=_parsing)
declare("string", "cidr -> string", lambda cidr: f"{cidr.address}/{cidr.bits}", cost=_parsing)

# An absolute URL or an absolute path, as in an HTTP request.
_URL = re.compile(
    r"(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*):|(?=/))"
    r"(?://(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*))?(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?"
)
_HOST = re.compile(r"(\[[^\]]*\]|[^\[ \\^`{|}][^ \\^`{|}]*?|)(?::([0-9]*))?")
_MALFORMED = re.compile(r"%(?![0-9A-Fa-f]{2})")
_PATH_SAFE = "/$&+,:;=@"


@function("url", "string -> url", cost=_parsing)
def read_url(text: str) -> Url:
    form = None if re.search(r"[\x00-\x1f\x7f]", text) else _URL.fullmatch(text)
    url = Url(**form.groupdict("")) if form else None
    host = _HOST.fullmatch(url.host) if url else None
    if not url or not host or _MALFORMED.search(url.host + url.path) or _bad_port(host):
        raise Failure(f'{shown(text)} is not a URL: write it as in "https://example.com/path", or "/path"')
    path = url.path if url.path.startswith("/") else ""
    return Url(url.scheme.lower(), url.user, url.host, path, url.query, url.fragment)


def _bad_port(host: re.Match[str]) -> bool:
    return host[2] is None and ":" in host[1].rpartition("]")[2]


def _host_and_port(url: Url) -> tuple[str, str]:
    form = _HOST.fullmatch(url.host)
    assert form is not None
    return form[1].removeprefix("[").removesuffix("]"), form[2] or ""


@function(".getEscapedPath", "url -> string", cost=lambda url: 10 + len(url.path))
def _escaped_path(url: Url) -> str:
    """As it was written, if that is properly escaped."""
    if quote(url.path, f"{_PATH_SAFE}!'()*[]%", errors="replace") == url.path:
        return url.path
    return quote(unquote(url.path), _PATH_SAFE, errors="replace")


@function(".getQuery", "url -> map(string, list(string))", cost=lambda url: 10 + len(url.query))
def _query(url: Url) -> dict[str, tuple[str, ...]]:
    sound = "&".join(pair for pair in url.query.split("&") if ";" not in pair and not _MALFORMED.search(pair))
    return {key: tuple(values) for key, values in parse_qs(sound, keep_blank_values=True).items()}


declare("isURL", "string -> bool", succeeds(read_url), cost=_parsing)
declare(".getScheme", "url -> string", lambda url: url.scheme)
declare(".getHost", "url -> string", lambda url: url.host)
declare(".getHostname", "url -> string", lambda url: _host_and_port(url)[0])
declare(".getPort", "url -> string", lambda url: _host_and_port(url)[1])
