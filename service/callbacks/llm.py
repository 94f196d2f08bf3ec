"""`rlm_query`: a question for the operator's language model. Its key never enters a sandbox."""

import asyncio
import logging
import re
from contextlib import suppress
from typing import Any

import httpx

from ...sandboxes.protocol import HostError, SetupError
from ..settings import Settings

log = logging.getLogger(__name__)

_TIMEOUT_S = 300
_ATTEMPTS = 3
_FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 20
_ERROR_WORD = re.compile(r'"(code|type|param)": ?"([A-Za-z_]{1,40})"')
# Not the model or the address: those are the operator's to choose, and to pay for.
_OPTIONS = (
    "temperature",
    "top_p",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "seed",
    "response_format",
)


class LanguageModel:
    """A client of the operator's chat-completions endpoint."""

    def __init__(self, settings: Settings) -> None:
        if not _is_web_address(settings.llm_url or ""):
            raise SetupError("WARMGRAPH_LLM_URL is not a URL.", "Give it as https://HOST/v1.")
        key = self._key = settings.llm_api_key
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError(
                "WARMGRAPH_LLM_API_KEY has a character that no key has.", "Copy it anew."
            )
        url = httpx.URL(settings.llm_url or "")  # whose query, such as Azure's version, is kept
        base = url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = url.copy_with(path=f"{base}/chat/completions")
        self._model = settings.llm_model
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.AsyncClient(headers=headers, timeout=_TIMEOUT_S)

    async def rlm_query(
        self, prompt: str, context: str = "", *, system: str = "", **options: Any
    ) -> str:
        """Return the model's answer to a prompt, with `context` appended to it."""
        if not all(isinstance(text, str) for text in (prompt, context, system)):
            raise TypeError("rlm_query takes its prompt, context and system as text")
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"rlm_query has no option {unknown[0]}. It has: {', '.join(_OPTIONS)}")
        messages = [{"role": "system", "content": system}] if system else []
        messages.append(
            {"role": "user", "content": f"{prompt}\n\n{context}" if context else prompt}
        )
        body = {"messages": messages, **options, **({"model": self._model} if self._model else {})}
        response = await self._post(body)
        try:
            choice = response.json()["choices"][0]
            message = choice["message"]
            if message.get("refusal"):
                raise HostError("", f"the model refused: {message['refusal']}")
            content = message.get("content") or ""
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HostError("", "the model's endpoint did not send a chat completion") from None
        if choice.get("finish_reason") == "content_filter":
            raise HostError("", "the endpoint's content filter held back the model's answer")
        if choice.get("finish_reason") == "length" and not text:
            raise HostError("", "the model reached its limit on tokens before it wrote an answer")
        return text

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        """Return the endpoint's successful reply. A busy or failing one is asked again."""
        attempt = 0
        while True:
            # An endpoint's own words may repeat the key or its address, so a guest gets only codes.
            try:
                response = await self._http.post(self._url, json=body)
            except httpx.HTTPError as cause:
                detail = f"the model's endpoint did not answer ({type(cause).__name__})"
                raise HostError("ConnectionError", detail) from None
            if response.is_success:
                return response
            wait_s = _FIRST_WAIT_S * 2**attempt
            with suppress(KeyError, ValueError):
                wait_s = float(response.headers["retry-after"])
            attempt += 1
            may_pass = response.status_code == 429 or response.is_server_error
            if not may_pass or attempt == _ATTEMPTS or not 0 <= wait_s <= _LONGEST_WAIT_S:
                raise self._failure(response)
            await asyncio.sleep(wait_s)

    def _failure(self, response: httpx.Response) -> HostError:
        """Log the endpoint's error, and return one for the guest that has only its codes."""
        said = response.text.replace(self._key, "…") if self._key else response.text
        log.warning("rlm_query got HTTP %d: %r", response.status_code, said[:500])
        words = ", ".join(f"{key} {word}" for key, word in _ERROR_WORD.findall(said)[:3])
        cause = f"the model's endpoint answered HTTP {response.status_code}"
        if response.status_code in (401, 403):
            return HostError("", f"{cause}. The operator has to check WARMGRAPH_LLM_API_KEY")
        return HostError("", f"{cause} ({words})" if words else cause)

    async def close(self) -> None:
        """Close the connections."""
        await self._http.aclose()


def _is_web_address(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.raw_host)
