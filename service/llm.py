"""`rlm_query`: a question for the operator's language model. Its key never enters a sandbox."""

from typing import Any

import httpx

from ..sandboxes.protocol import HostError, SetupError
from .settings import Settings

_PATIENCE_S = 300
# Not the model or the address: those are the operator's to choose, and to pay for.
_OPTIONS = ("temperature", "top_p", "max_tokens", "stop", "seed", "response_format")


class LanguageModel:
    def __init__(self, settings: Settings) -> None:
        url = (settings.llm_url or "").rstrip("/").removesuffix("/chat/completions")
        if not _is_web_address(url):
            raise SetupError("WARMGRAPH_LLM_URL is not a URL. Give it as https://HOST/v1.")
        key = settings.llm_api_key
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("WARMGRAPH_LLM_API_KEY has a character that no key has. Copy it anew.")
        self._url, self._model = f"{url}/chat/completions", settings.llm_model
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.AsyncClient(headers=headers, timeout=_PATIENCE_S)

    async def rlm_query(
        self, prompt: str, context: str = "", *, system: str = "", **options: Any
    ) -> str:
        if not all(isinstance(text, str) for text in (prompt, context, system)):
            raise TypeError("rlm_query takes its prompt, context and system as text")
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"rlm_query has no option {unknown[0]}. It has: {', '.join(_OPTIONS)}")
        messages = [{"role": "system", "content": system}] if system else []
        messages.append(
            {"role": "user", "content": f"{prompt}\n\n{context}" if context else prompt}
        )
        body = {"messages": messages, **options, **({"model": self._model} if self._model else {})}
        # An endpoint's own words may repeat the key or its address, so the guest gets none of them.
        try:
            response = await self._http.post(self._url, json=body)
        except httpx.HTTPError as cause:
            detail = f"the model's endpoint did not answer ({type(cause).__name__})"
            raise HostError("ConnectionError", detail) from None
        if not response.is_success:
            raise HostError("", f"the model's endpoint answered HTTP {response.status_code}")
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise HostError("", "the model's endpoint did not send a chat completion") from None

    async def close(self) -> None:
        await self._http.aclose()


def _is_web_address(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.raw_host)
