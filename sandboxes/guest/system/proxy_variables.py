"""Where a guest finds the proxy, and the environment variables that tell its programs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping

# The same in every cell, so that a client which a branch or a woken workspace inherits still works.
ADDRESS = ("127.0.0.1", 3128)
CERTIFICATES = "certificates.pem"  # in the cell's directory
_URL = "http://{}:{}".format(*ADDRESS)
_BASE_URL_PREFIX = "WARMGRAPH_DESTINATION_"
_OWN_HOSTS = "localhost,127.0.0.1,::1,0.0.0.0,sandbox"
_PROXY = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), _URL),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), _OWN_HOSTS),
    "NODE_USE_ENV_PROXY": "1",
}
_BUNDLE = f"/sandbox/{CERTIFICATES}"
_TRUST = {
    **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), _BUNDLE),
    # Not GIT_SSL_CAINFO, which would outrank a command's own `-c http.sslCAInfo`.
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "http.sslCAInfo",
    "GIT_CONFIG_VALUE_0": _BUNDLE,
}


def base_url(destination: str) -> str:
    """Return the URL under which requests go to a destination, with its secret added."""
    return f"{_URL}/{destination}"


def split_path(path: str) -> tuple[str, str] | None:
    """Return the destination that a path under a base URL names, and the path that it is for."""
    before, mark, query = path.partition("?")
    name, _, rest = before[1:].partition("/")
    if not (name.replace("-", "").replace("_", "").isalnum() and len(name) <= 64):
        return None
    return name, f"/{rest}{mark}{query}"


def for_guest(destinations: Iterable[str], has_certificates: bool) -> dict[str, str]:
    """Return the variables of a guest that may use the proxy."""
    base_urls = {
        _BASE_URL_PREFIX + name.upper().replace("-", "_"): base_url(name) for name in destinations
    }
    return _PROXY | base_urls | (_TRUST if has_certificates else {})


def apply(variables: Mapping[str, str], environ: MutableMapping[str, str]) -> None:
    """Set these variables in place of any that were set before. The caller's own values stand."""
    for name in _ours(environ):
        if name not in variables:
            del environ[name]
    for name, value in variables.items():
        environ.setdefault(name, value)


def forget(environ: MutableMapping[str, str]) -> None:
    """Remove the variables, from a process whose children may have another policy."""
    apply({}, environ)


def _ours(environ: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that `apply` has set, which are known by their values."""
    if _URL not in (environ.get(name) for name in _PROXY):
        return []
    fixed = _PROXY | (_TRUST if environ.get("GIT_CONFIG_VALUE_0") == _BUNDLE else {})
    return [
        name
        for name, value in environ.items()
        if fixed.get(name) == value or (name.startswith(_BASE_URL_PREFIX) and _URL in value)
    ]
