"""A client of the forkd controller's REST API. It acts on status codes, never on error text."""

from __future__ import annotations

import ast
import asyncio
import json
import os
import re
from contextlib import suppress
from typing import Any

import httpx

from ..protocol import NotStarted, Unavailable

TIMEOUT_S = 20
TAG = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LARGEST_REPLY = 16 << 20
_SET_UP = (
    "Run a forkd controller on a host with KVM, and set FORKD_URL, FORKD_TOKEN and "
    "FORKD_SNAPSHOT_TAG."
)
CHECK_CONTROLLER = "Check the controller with `curl $FORKD_URL/healthz`, and read its log."


class ControllerError(Unavailable):
    """The controller answered with an error status."""

    def __init__(self, status: int, message: str, fix: str) -> None:
        super().__init__(message, fix)
        self.status = status


class Controller:
    """The controller that FORKD_URL names. Every failure to use it is raised as NotStarted."""

    def __init__(self) -> None:
        """Read the FORKD_* variables, without connecting. Raises Unavailable if one is wrong."""
        self.url = os.environ.get("FORKD_URL", "").strip()
        self.tag = os.environ.get("FORKD_SNAPSHOT_TAG", "").strip()
        token = os.environ.get("FORKD_TOKEN", "").strip()
        if not self.url:
            raise Unavailable("FORKD_URL is not set", _SET_UP)
        if not re.fullmatch(r"https?://[^\s@]+", self.url):
            fix = "Set it as in FORKD_URL=http://127.0.0.1:8889, and the token in FORKD_TOKEN."
            raise Unavailable("FORKD_URL is not an http or https address", fix)
        if not TAG.fullmatch(self.tag):
            what = "is not a tag of 1 to 64 letters, digits, - and _" if self.tag else "is not set"
            fix = "Set it to a snapshot whose guest has Python 3.10 or later."
            raise Unavailable(f"FORKD_SNAPSHOT_TAG {what}", fix)
        if not (token.isascii() and token.isprintable()):
            raise Unavailable("FORKD_TOKEN is not plain text", "Copy it from forkd's --token-file.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._client: httpx.AsyncClient | None = None

    async def ask(
        self, method: str, path: str, body: object = None, within_s: float = TIMEOUT_S
    ) -> Any:
        """Make a request, and return its JSON reply."""
        try:
            async with asyncio.timeout(within_s):
                status, content = await self._exchange(method, path, body)
        except TimeoutError:
            detail = f"the forkd controller gave no answer to {method} {path} in {within_s:g} s"
            raise Unavailable(detail, CHECK_CONTROLLER) from None
        except (httpx.HTTPError, httpx.InvalidURL) as cause:
            why = str(cause) or type(cause).__name__
            detail = f"the forkd controller at {self.url} cannot be reached: {why}"
            raise Unavailable(detail, CHECK_CONTROLLER) from None
        if status == 401:
            fix = "Set FORKD_TOKEN to the content of the controller's --token-file."
            raise ControllerError(status, "the forkd controller does not take our token", fix)
        if status >= 300:
            message = content[:500].decode(errors="replace")
            with suppress(ValueError, TypeError, KeyError):
                message = json.loads(content)["error"]
            what = "is full" if status == 503 else f"answered {status}"
            raise ControllerError(
                status,
                f"the forkd controller {what} at {method} {path}: {message}",
                CHECK_CONTROLLER,
            )
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise Unavailable(
                f"what answers at {self.url} is no forkd controller", _SET_UP
            ) from None

    async def evaluate(self, id: str, expression: str, within_s: float = TIMEOUT_S) -> Any:
        """Return the value of an expression in a sandbox: a short literal or a base64 string."""
        reply = await self.ask("POST", f"/v1/sandboxes/{id}/eval", {"code": expression}, within_s)
        text = reply.get("result") if isinstance(reply, dict) else None
        if not isinstance(text, str):
            message = reply.get("error") if isinstance(reply, dict) else None
            fix = "Set FORKD_SNAPSHOT_TAG to a snapshot whose guest has Python 3.10 or later."
            raise Unavailable(f"the agent failed in forkd's guest: {str(message)[:500]}", fix)
        if text.startswith("'") and text.endswith("'"):  # base64, which has nothing to escape
            return text[1:-1]
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(text[:20])
        raise NotStarted("forkd's guest sent a malformed reply")

    async def delete(self, kind: str, name: str) -> None:
        """Delete one of the "sandboxes" or "snapshots", unless it is already gone."""
        try:
            await self.ask("DELETE", f"/v1/{kind}/{name}")
        except ControllerError as refusal:
            if refusal.status != 404:
                raise

    async def close(self) -> None:
        """Close the connections to the controller."""
        if self._client:
            await self._client.aclose()

    async def _exchange(self, method: str, path: str, body: object) -> tuple[int, bytes]:
        """Make a request, and return the reply's status and its body, whose size is bounded."""
        self._client = self._client or httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers,
            timeout=None,
            limits=httpx.Limits(max_connections=None),  # each machine keeps one waiting
            verify=httpx.create_ssl_context() if self.url.startswith("https") else False,
            trust_env=False,
        )
        async with self._client.stream(method, path, json=body) as response:
            content = bytearray()
            async for part in response.aiter_bytes():
                content += part
                if len(content) > _LARGEST_REPLY:
                    raise NotStarted("forkd's guest sent a reply that is too large")
            return response.status_code, bytes(content)
