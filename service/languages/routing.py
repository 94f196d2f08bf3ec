"""Routes a program by its language, which is probed on a rung when a request first needs it."""

import asyncio
from collections import defaultdict

from cachetools import TTLCache

from ...kg import KnowledgeGraph, Language, Routing
from ...sandboxes.protocol import Channel, Job, Limits, NotStarted, SandboxFatalError, Unfit
from ..rungs.protocol import Rung, Rungs
from ..schema.refusals import Refusal
from ..schema.requests import PYTHON, CallRequest
from ..snapshots.manager import Snapshots
from .compilations import compile_on
from .steps import in_a_run

_LIMITS = Limits(timeout_s=120)
_TRY_AGAIN_S = 30  # so that a compiler that has just been installed is found
_NOT_STARTED = (126, 127)  # a shell's exit codes for a program that it cannot run or find
_FIX = (
    "Install the language's programs where guests find them: in /usr/bin or /usr/local/bin, or in "
    "the rung's image. `warmgraph query languages` shows its commands."
)


class LanguageRouter:
    """Finds a request's language, and narrows its route to the rungs that have shown it."""

    def __init__(self, graph: KnowledgeGraph, rungs: Rungs, snapshots: Snapshots) -> None:
        self._graph, self._rungs, self._snapshots = graph, rungs, snapshots
        self._languages = graph.routes.languages
        self._failures = TTLCache[tuple[str, Language], str](1000, _TRY_AGAIN_S)
        self._probing: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    def language_of(self, request: CallRequest) -> Language | None:
        """Return the request's language, or None for Python. Refuses what cannot go with it."""
        if request.language == PYTHON:
            return None
        if (language := self._languages.find(request.language)) is None:
            names = ", ".join([PYTHON, *self._languages.names()])
            detail = f"No language is called {request.language[:100]!r}."
            fix = f"Give `language` as one of {names}. The operator can add a :Language."
            raise Refusal("unsupported_language", detail, fix)
        if request.inputs or request.callbacks:
            field = "inputs" if request.inputs else "callbacks"
            detail = f"`{field}` is only for Python, and the language is {language.name}."
            raise Refusal("invalid_request", detail, "Use `stdin`, `env` or `files`.")
        return language

    async def narrow(self, routing: Routing, language: Language) -> Routing:
        """Probe the route's rungs until one has the language, and ask route.rq again with it."""
        fault = None
        for rung in self._rungs.capable(routing):
            try:
                if await self._has(rung, language):
                    break
            except (SandboxFatalError, Unfit) as cause:  # which says nothing of the language
                fault = cause
        narrowed = self._languages.route(routing, language)
        if narrowed.chain:
            return narrowed
        raise fault or self._no_rung(narrowed, language)

    async def _has(self, rung: Rung, language: Language) -> bool:
        """Return whether the rung has the language, and probe it if that is not known."""
        key = rung.name, language
        async with self._probing[rung.name, language.name]:
            if not (self._languages.is_shown(*key) or key in self._failures):
                if failure := await self._probe(rung, language):
                    self._failures[key] = failure
                else:
                    self._languages.set_shown(*key)
        return self._languages.is_shown(*key)

    async def _probe(self, rung: Rung, language: Language) -> str | None:
        """Compile and run the language's sample, and return why that failed, if it did.

        With no sample the source is empty, and it is enough that the first command starts.
        """
        base = await self._snapshots.blueprint(self._graph.snapshot("base"))
        job = Job(language.sample.encode(), base, limits=_LIMITS)
        built, result = {}, None
        if language.compile:
            result, built, _ = await compile_on(rung, language, job, Channel())
        if result is None or (result.status == "ok" and language.sample):
            result = await rung.execute(in_a_run(job, language, language.run, built), Channel())
        cause = result.error["message"] if result.error else f"exit code {result.exit_code}"
        if result.status == "fault":
            raise NotStarted(f"the probe for {language.name} failed: {cause}")
        has_started = result.status == "error" and result.exit_code not in _NOT_STARTED
        if result.status == "ok" or (has_started and not language.sample):
            return None
        return result.stderr.decode(errors="replace").strip()[-300:] or cause

    def _no_rung(self, routing: Routing, language: Language) -> Refusal:
        """Build the refusal for a language that no rung has, with what each probe met."""
        rejected = []
        for rung, reason in routing.rejected:
            failure = self._failures.get((rung, language))
            rejected.append({"rung": rung, "reason": f"{reason} {failure or ''}".strip()})
        reasons = (f"{each['rung']}: {each['reason']}" for each in rejected)
        detail = "\n".join([f"No rung that is allowed can run {language.name}.", *reasons])
        return Refusal("no_rung", detail, _FIX, rejected=rejected)
