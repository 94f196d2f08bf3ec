"""Runs uv, outside the jail. It takes wheels only, so no package's own code runs here."""

import asyncio
import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from ..schema.refusals import Refusal
from .indexes import index_settings

log = logging.getLogger(__name__)

Pins = tuple[tuple[str, str], ...]

_TIMEOUT_S = 900
_PIN = re.compile(r"^([A-Za-z0-9._-]+)==(\S+)", re.MULTILINE)
_CREDENTIALS = re.compile(r"://[^/@\s]+@")
_WARNING = re.compile(r"^warning: (.*)", re.MULTILINE)
_UNREACHABLE = ("error sending request", "Failed to fetch", "Failed to download")
_ACCESS_DENIED = ("401 Unauthorized", "403 Forbidden")
_NEEDS_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")


class NoWheel(Refusal):
    """A resolution failed for want of a wheel. `wanted` has the versions lacking, by package."""

    def __init__(self, detail: str, fix: str, wanted: dict[str, str]) -> None:
        super().__init__("packages_failed", detail, fix)
        self.wanted = wanted


async def resolve(
    python: str, requirements: Sequence[str], links: Sequence[str] = (), alone: bool = False
) -> Pins:
    """Return the names and versions that meet these requirements, and their dependencies.

    `links` take the place of the operator's `find-links`. With `alone`, dependencies are ignored.
    """
    options = ["--no-header", "--no-annotate", *_link_options(links)]
    if alone:
        options.append("--no-deps")
    listing = await _uv("compile", "-", *options, python=python, stdin=requirements)
    return tuple(sorted(_PIN.findall(listing)))


async def install(python: str, pins: Pins, target: Path, links: Sequence[str] = ()) -> None:
    """Install exactly these versions into a directory."""
    await _uv(
        *("install", "--requirement", "-", "--no-deps", "--target", str(target)),
        # Copies, so that a layer shares no file with uv's cache. Guests cannot write bytecode.
        *("--link-mode", "copy", "--compile-bytecode", *_link_options(links)),
        python=python,
        stdin=[f"{name}=={version}" for name, version in pins],
    )


def _link_options(links: Sequence[str]) -> list[str]:
    return [f"--find-links={place}" for place in links]


async def _uv(*arguments: str, python: str, stdin: Sequence[str]) -> str:
    """Run `uv pip` and return its output, or raise the refusal for its failure."""
    settings = await asyncio.to_thread(index_settings)
    common = ("--python", python, "--only-binary", ":all:", "--color", "never", "--no-progress")
    with tempfile.TemporaryFile() as listed:  # a pipe breaks if uv dies early
        listed.write("\n".join(stdin).encode())
        listed.seek(0)
        process = await asyncio.create_subprocess_exec(
            *(find_uv_bin(), "pip", *arguments, *common, *settings.flags),
            stdin=listed,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd="/",  # or uv would take settings from whatever project the service was started in
            env=settings.env,
        )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, errors = await process.communicate()
    except TimeoutError:
        raise unreachable(f"uv took more than {_TIMEOUT_S} s.") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    said = _CREDENTIALS.sub("://", errors.decode(errors="replace"))
    if process.returncode == 0:
        for warning in _WARNING.findall(said):  # such as of an extra that a package does not have
            log.warning("uv: %s", warning)
        return output.decode()
    if process.returncode and process.returncode < 0:
        detail = f"The installer was ended by signal {-process.returncode}."
        raise Refusal("installer_lost", detail, "Try again. The host may be short of memory.")
    message = " ".join(_WARNING.sub("", said).split())[:2000]
    if "No space left" in message:
        raise Refusal("disk_full", message, "Free some space under the state directory.")
    if any(sign in message for sign in (*_UNREACHABLE, *_ACCESS_DENIED)):
        raise unreachable(message)
    detail = f"Cannot install {', '.join(stdin)[:500]}: {message}"
    fix = "Check the names and versions."
    if names := _NEEDS_WHEEL.findall(said):
        raise NoWheel(detail, fix, {name: _versions_without_wheels(name, said) for name in names})
    raise Refusal("packages_failed", detail, fix)


def _versions_without_wheels(name: str, said: str) -> str:
    """Return the specifier by which uv's error names a package's versions, or none for all."""
    pattern = rf"\b{re.escape(name)}([<>=!~]\S*) ha(?:s|ve) no usable wheels"
    found = re.search(pattern, " ".join(said.split()))
    return found[1] if found else ""


def unreachable(message: str) -> Refusal:
    """Return the refusal for an index that has failed."""
    fix = "Try again, or have the operator check the service's index settings."
    return Refusal(
        "index_unreachable", f"The package index did not answer, or denied access: {message}", fix
    )
