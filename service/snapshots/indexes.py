"""The operator's package indexes, as settings for uv.

uv does not read pip's settings, which most operators have. Each tool is asked for its own, so that
no file, spelling or rule of precedence is missed, which would send requests to the public index.
"""

import json
import logging
import os
import ssl
import subprocess
import sys
from math import ceil
from threading import Lock
from typing import Any, NamedTuple

from cachetools import TTLCache, cached
from uv import find_uv_bin

from ..schema.refusals import Refusal
from ..settings import SECRET_PREFIX

log = logging.getLogger(__name__)

_KEPT_S = 60
_UV_DEFAULT_TIMEOUT_S = 30
# `pip config list` shows each source's values and not the outcome, and nothing if pip is quiet.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
command = create_command("install")
options = vars(command.parse_args([])[0])
if options["index_url"] == command.parser.get_option("--index-url").default:
    options["index_url"] = None
print(json.dumps(options, default=str))
"""


class IndexSettings(NamedTuple):
    """The environment and flags for uv. Addresses are in the first, since they hold passwords."""

    env: dict[str, str]
    flags: list[str]


@cached(TTLCache(1, _KEPT_S), lock=Lock())
def index_settings() -> IndexSettings:
    """Return pip's settings in uv's terms, under uv's own. It blocks for about a second."""
    pip = json.loads(_output("pip", [sys.executable, "-P", "-c", _ASK_PIP], _environment()))
    found = _connection_variables(pip)
    is_off = os.environ.get("UV_NO_INDEX", "").lower() in ("1", "true", "yes", "on")
    uv_configured, uv_default = _uv_indexes()
    if uv_configured == uv_default:
        found |= _index_variables(pip["index_url"], pip["extra_index_urls"])
        is_off = is_off or pip["no_index"]
    elif (
        uv_configured[:1] == uv_default[:1]
    ):  # uv only adds to the public index, which pip's has replaced
        found["UV_DEFAULT_INDEX"] = pip["index_url"]
    env = {name: value for name, value in found.items() if value}
    env |= {name: value for name, value in _environment().items() if value or name not in env}
    return IndexSettings(env, ["--no-index"] if is_off else [])


@cached(TTLCache(1, _KEPT_S), lock=Lock())
def search_places() -> tuple[list[str], list[str]]:
    """Return the indexes that uv searches, in its order, and its `find-links`. It blocks."""
    settings = index_settings()
    command = [*_listing_command(), "--emit-find-links", *settings.flags]
    listed = [line.partition(" ") for line in _output("uv", command, settings.env).splitlines()]
    extra, default, links = (
        [place for option, _, place in listed if option == wanted]
        for wanted in ("--extra-index-url", "--index-url", "--find-links")
    )
    return [] if "--no-index" in settings.flags else extra + default, links


def _environment() -> dict[str, str]:
    """Return the service's environment without destinations' secrets, which no tool needs."""
    return {name: value for name, value in os.environ.items() if not name.startswith(SECRET_PREFIX)}


def _index_variables(index: str | None, extras: list[str]) -> dict[str, str]:
    """Return variables that put `index-url` first, and pip's default index, if it is used, last.

    uv takes a package from the first index that has its name, and tries its default index last.
    """
    if index is None:
        return {"UV_INDEX": " ".join(extras)}
    *others, last = [index, *extras]
    return {"UV_INDEX": " ".join(others), "UV_DEFAULT_INDEX": last}


def _connection_variables(pip: dict[str, Any]) -> dict[str, str | None]:
    """Return the variables for pip's links, proxy, certificates and timeout."""
    links = [link for link in pip["find_links"] if "://" in link or os.path.exists(link)]
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    found = {
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(pip["trusted_hosts"]),
        "HTTP_PROXY": pip["proxy"],
        "HTTPS_PROXY": pip["proxy"],
        "SSL_CERT_FILE": pip["cert"] or bundle,
        "SSL_CLIENT_CERT": pip["client_cert"],
    }
    if pip["timeout"] > _UV_DEFAULT_TIMEOUT_S:
        found["UV_HTTP_TIMEOUT"] = str(ceil(pip["timeout"]))
    if ssl.get_default_verify_paths().cafile:  # pip trusts the system's store, and uv only its own
        found["UV_SYSTEM_CERTS"] = "1"
    return found


def _uv_indexes() -> tuple[list[str], list[str]]:
    """Return the indexes that uv lists with its settings and with none, the default one first."""
    command = _listing_command()
    configured = _output("uv", command, _environment())
    uv_default = _output("uv", [*command, "--no-config"], {})
    return configured.splitlines(), uv_default.splitlines()


def _listing_command() -> list[str]:
    """Return the command that has uv list its indexes, and do nothing else."""
    command = [find_uv_bin(), "pip", "compile", "-", "--emit-index-url", "--no-header"]
    return [*command, "--offline", "--no-cache", "--python", sys.executable]


def _output(tool: str, command: list[str], env: dict[str, str]) -> str:
    """Return what a tool says of its settings. If it cannot say, no index is used at all."""
    done = subprocess.run(command, env=env, cwd="/", input="", capture_output=True, text=True)
    if done.returncode:
        # What it said may quote a line that has a password, so only the operator sees it.
        log.error("%s cannot read its settings: %s", tool, (done.stderr or done.stdout)[-2000:])
        detail = f"The service cannot tell which package index to use, because {tool} failed."
        raise Refusal("index_unreachable", detail, "Have the operator look in the service's log.")
    return done.stdout
