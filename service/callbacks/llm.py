"""`rlm_query`: a question for the operator's language model. Its key never enters a sandbox."""

import logging
import re
from typing import Any

import httpx

from ...sandboxes.protocol import HostError, SetupError
from ..settings import Settings

log = logging.getLogger(__name__)

_TIMEOUT_S = 300
_ERROR_CODE = re.compile(r'"code": ?"([a-z_]{1,40})"')
# Not the model or the address: those are the operator's to choose, and to pay for.
_OPTIONS = ("temperature", "top_p", "max_tokens", "stop", "seed", "response_format")


class LanguageModel:
    """A client of the operator's chat-completions endpoint."""

    def __init__(self, settings: Settings) -> None:
        url = (settings.llm_url or "").rstrip("/").removesuffix("/chat/completions")
        if not _is_web_address(url):
            raise SetupError("WARMGRAPH_LLM_URL is not a URL.", "Give it as https://HOST/v1.")
        key = self._key = settings.llm_api_key
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError(
                "WARMGRAPH_LLM_API_KEY has a character that no key has.", "Copy it anew."
            )
        self._url = f"{url}/chat/completions"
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
        # An endpoint's own words may repeat the key or its address, so a guest gets only a code.
        try:
            response = await self._http.post(self._url, json=body)
        except httpx.HTTPError as cause:
            detail = f"the model's endpoint did not answer ({type(cause).__name__})"
            raise HostError("ConnectionError", detail) from None
        if not response.is_success:
            raise self._failure(response)
        try:
            message = response.json()["choices"][0]["message"]
            if message.get("refusal"):
                raise HostError("", f"the model refused: {message['refusal']}")
            content = message["content"] or ""
            return content if isinstance(content, str) else "".join(p["text"] for p in content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HostError("", "the model's endpoint did not send a chat completion") from None

    def _failure(self, response: httpx.Response) -> HostError:
        """Log the endpoint's error, and return one for the guest that has only its codes."""
        said = response.text.replace(self._key, "…") if self._key else response.text
        log.warning("rlm_query got HTTP %d: %r", response.status_code, said[:500])
        code = _ERROR_CODE.search(said)
        cause = f"the model's endpoint answered HTTP {response.status_code}"
        if response.status_code in (401, 403):
            return HostError("", f"{cause}. The operator has to check WARMGRAPH_LLM_API_KEY")
        return HostError("", f"{cause} ({code[1]})" if code else cause)

    async def close(self) -> None:
        """Close the connections."""
        await self._http.aclose()


def _is_web_address(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.raw_host)
