"""Finds and downloads a package's source distribution, from the indexes that uv uses.

uv and pip cannot do only that: each runs the package's own code to learn its dependencies.
"""

import hashlib
import os
import ssl
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import httpx
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidSdistFilename, parse_sdist_filename
from packaging.version import Version

from ..schema.refusals import Refusal
from .indexes import index_settings, search_places
from .installer import unreachable

_LARGEST_BYTES = 128 << 20
_TIMEOUT_S = 60


class SourceArchive(NamedTuple):
    """A source distribution, at a URL or a local path."""

    name: str
    version: Version
    location: str | Path


class _Links(HTMLParser):
    """The attributes of each link in an index's page."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))


def find(name: str, wanted: SpecifierSet, python: str) -> SourceArchive | None:
    """Return the newest source of a package that is `wanted`, and is for this Python. It blocks.

    As in uv, only the first index that has the name counts, so no later one can stand in for it.
    """
    indexes, link_pages = search_places()
    pages = (_listing(f"{index.rstrip('/')}/{name}/", python) for index in indexes)
    locations = next((page for page in pages if page is not None), [])
    locations += [each for page in link_pages for each in _listing(page, python) or ()]
    archives = {}
    for location in locations:
        file_name = unquote(urlsplit(str(location)).path.rpartition("/")[2])
        with suppress(InvalidSdistFilename):
            its_name, version = parse_sdist_filename(file_name)
            if its_name == name:
                archives.setdefault(version, SourceArchive(name, version, location))
    newest = max(wanted.filter(archives), default=None)
    return None if newest is None else archives[newest]


def download(archive: SourceArchive) -> bytes:
    """Return an archive's content, checked against any hash that its index gave. It blocks."""
    if isinstance(archive.location, Path):
        return archive.location.read_bytes()
    package = f"{archive.name} {archive.version}"
    if (found := _get(archive.location)) is None:
        raise unreachable(f"it lists {package}, and does not have it.")
    _, content = found
    kind, _, expected = urlsplit(archive.location).fragment.partition("=")
    if kind in hashlib.algorithms_guaranteed and hashlib.new(kind, content).hexdigest() != expected:
        raise unreachable(f"{package} does not have the hash that it lists.")
    return content


def _listing(place: str, python: str) -> list[str | Path] | None:
    """Return the files that a page or a directory offers, or None if it does not exist."""
    if not place.startswith(("http://", "https://")):
        folder = Path(unquote(urlsplit(place).path) if place.startswith("file:") else place)
        return [*folder.iterdir()] if folder.is_dir() else None
    if (found := _get(place)) is None:
        return None
    address, page = found
    return [*_usable_links(address, page.decode(errors="replace"), python)]


def _usable_links(address: str, page: str, python: str) -> Iterator[str]:
    for link in _Links(page).found:
        with suppress(InvalidSpecifier):
            pythons = SpecifierSet(link.get("data-requires-python") or "")
            if "data-yanked" not in link and pythons.contains(python):
                yield urljoin(address, link.get("href") or "")


def _get(url: str) -> tuple[str, bytes] | None:
    """Return the final address and the content of a URL, or None if it is not found."""
    env = index_settings().env
    trust = ssl.create_default_context(cafile=env.get("SSL_CERT_FILE") or None)
    if certificate := env.get("SSL_CLIENT_CERT"):
        trust.load_cert_chain(certificate)
    proxy = None if "HTTPS_PROXY" in os.environ else env.get("HTTPS_PROXY")  # from pip's settings
    content = bytearray()
    try:
        with (
            httpx.Client(verify=trust, proxy=proxy, timeout=_TIMEOUT_S, auth=_login(url)) as client,
            client.stream(
                "GET", url, headers={"Accept": "text/html, */*"}, follow_redirects=True
            ) as reply,
        ):
            if reply.status_code == httpx.codes.NOT_FOUND:
                return None
            if not reply.is_success:
                raise unreachable(f"{reply.url.host} answered {reply.status_code}.")
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > _LARGEST_BYTES:
                    detail = f"A source distribution is over {_LARGEST_BYTES >> 20} MiB."
                    raise Refusal("packages_failed", detail, "Have the operator provide a wheel.")
            return str(reply.url), bytes(content)
    except (httpx.HTTPError, httpx.InvalidURL) as cause:  # whose text may hold a password
        raise unreachable(f"{urlsplit(url).hostname} failed with {type(cause).__name__}.") from None


def _login(url: str) -> httpx.Auth | None:
    """Return the credentials for a URL: those of an index on the same host, or those in netrc."""
    target = httpx.URL(url)
    for place in (each for places in search_places() for each in places):
        index = httpx.URL(place)
        if index.userinfo and (index.scheme, index.netloc) == (target.scheme, target.netloc):
            return httpx.BasicAuth(index.username, index.password)
    with suppress(FileNotFoundError):
        return httpx.NetRCAuth(os.environ.get("NETRC"))
    return None
