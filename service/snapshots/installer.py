"""Runs uv, outside the jail. It takes wheels only, so no package's own code runs here."""

import asyncio
import configparser
import os
import re
import sys
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from uv import find_uv_bin

from ..schema.refusals import Refusal

Pins = tuple[tuple[str, str], ...]

_TIMEOUT_S = 900
_PIN = re.compile(r"^([A-Za-z0-9._-]+)==(\S+)", re.MULTILINE)
_CREDENTIALS = re.compile(r"://[^/@\s]+@")
_UV_INDEXES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX")
_UNREACHABLE = ("error sending request", "Failed to fetch", "Failed to download")


async def resolve(python: str, requirements: Sequence[str]) -> Pins:
    """Return the names and versions that meet these requirements, dependencies included."""
    options = ("--no-header", "--no-annotate")
    listing = await _uv("compile", "-", *options, python=python, stdin=requirements)
    return tuple(sorted(_PIN.findall(listing)))


async def install(python: str, pins: Pins, target: Path) -> None:
    """Install exactly these versions into a directory."""
    await _uv(
        *("install", "--requirement", "-", "--no-deps", "--target", str(target)),
        # Copies, so that a layer shares no file with uv's cache. Guests cannot write bytecode.
        *("--link-mode", "copy", "--compile-bytecode"),
        python=python,
        stdin=[f"{name}=={version}" for name, version in pins],
    )


async def _uv(*arguments: str, python: str, stdin: Sequence[str]) -> str:
    """Run `uv pip` and return its output, or raise the refusal for its failure."""
    common = ("--python", python, "--only-binary", ":all:", "--color", "never", "--quiet")
    process = await asyncio.create_subprocess_exec(
        *(find_uv_bin(), "pip", *arguments, *common, *_pips_flags()),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        cwd="/",  # or uv would take settings from whatever project the service was started in
        env=_pips_indexes() | dict(os.environ),
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, errors = await process.communicate("\n".join(stdin).encode())
    except TimeoutError:
        raise _unreachable(f"uv took more than {_TIMEOUT_S} s.") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode == 0:
        return output.decode()
    message = _CREDENTIALS.sub("://", " ".join(errors.decode(errors="replace").split()))[:2000]
    if "No space left" in message:
        raise Refusal("disk_full", message, "Free some space under the state directory.")
    if any(sign in message for sign in _UNREACHABLE):
        raise _unreachable(message)
    detail = f"Cannot install {', '.join(stdin)[:500]}: {message}"
    fix = "Check the names and versions. Only packages with a wheel for this platform can be used."
    raise Refusal("packages_failed", detail, fix)


def _unreachable(message: str) -> Refusal:
    fix = "Try again, or have the operator check the service's index settings."
    return Refusal("index_unreachable", f"The package index did not answer: {message}", fix)


def _pips_setting(name: str) -> str:
    """Return one of pip's settings, which uv does not read and most operators have set."""
    if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
        return value
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    files = ["/etc/pip.conf", os.path.expanduser("~/.pip/pip.conf"), _config_file("pip/pip.conf")]
    config = configparser.RawConfigParser()
    with suppress(configparser.Error, UnicodeDecodeError):
        config.read([] if chosen == os.devnull else [*files, f"{sys.prefix}/pip.conf", chosen])
    return config.get("install", name, fallback="") or config.get("global", name, fallback="")


def _config_file(name: str) -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), name)


def _uses_uvs_settings() -> bool:
    """Return whether uv has an index of its own. A file that only moves its cache has none."""
    if any(map(os.environ.get, _UV_INDEXES)):
        return True
    chosen = os.environ.get("UV_CONFIG_FILE")
    for file in [chosen] if chosen else ["/etc/uv/uv.toml", _config_file("uv/uv.toml")]:
        with suppress(OSError, ValueError):
            config = tomllib.loads(Path(file).read_text())
            if {*config, *config.get("pip", ())} & {"index", "index-url", "no-index"}:
                return True
    return False


def _pips_indexes() -> dict[str, str]:
    """Return pip's index settings as uv's variables.

    An address may hold a password, and a command line is public.
    """
    links = [
        link
        for link in _pips_setting("find-links").split()
        if "://" in link or os.path.exists(link)
    ]
    found = {"SSL_CERT_FILE": _pips_setting("cert"), "UV_FIND_LINKS": ",".join(links)}
    found["UV_INSECURE_HOST"] = " ".join(_pips_setting("trusted-host").split())
    if not _uses_uvs_settings():
        found["UV_DEFAULT_INDEX"] = _pips_setting("index-url")
        found["UV_EXTRA_INDEX_URL"] = " ".join(_pips_setting("extra-index-url").split())
    return {name: value for name, value in found.items() if value}


def _pips_flags() -> list[str]:
    switches = (
        "" if _uses_uvs_settings() else _pips_setting("no-index"),
        os.environ.get("UV_NO_INDEX", ""),
    )
    is_off = any(value.lower() in ("1", "true", "yes", "on") for value in switches)
    return ["--no-index"] if is_off else []
