"""The operator's functions that jailed code may call. They run in the service, outside any jail."""

import asyncio
import inspect
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore, Thread
from types import ModuleType
from typing import Any

from ...sandboxes.agent.callbacks import as_host_error
from ...sandboxes.protocol import HostError, SetupError
from ..schema.refusals import Refusal
from ..settings import Settings
from .llm import LanguageModel

# For each helper. Twice what one run can have under way, so no run takes them all.
_MOST_THREADS = 512
_UNDEFINED = re.compile(r"name '(\w+)' is not defined")


class _ThreadPool:
    """The threads that run one synchronous helper.

    A call cannot be stopped, so one that hangs must delay nothing else: no other call waits for its
    thread, and neither does the service's exit. ThreadPoolExecutor would do both.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = 0
        self._idle = Semaphore(0)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    def run(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        """Start `work` on an idle or a new thread, and return a future of its result."""
        if not self._idle.acquire(blocking=False):
            if self._count >= _MOST_THREADS:
                raise HostError("", f"{self._count} calls of {self._name} have not yet returned")
            Thread(target=self._serve, name=f"helper {self._name}", daemon=True).start()
            self._count += 1
        answer: Future[Any] = Future()
        self._calls.put((work, answer))
        return asyncio.wrap_future(answer)

    def _serve(self) -> None:
        while True:
            self._answer(*self._calls.get())
            self._idle.release()

    def _answer(self, work: Callable[[], Any], answer: Future[Any]) -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(work())
            except BaseException as error:  # a future cannot carry every kind as it is
                answer.set_exception(as_host_error(error))


class Helpers:
    """The functions of `--helpers`, and `rlm_query` if a language model is set."""

    def __init__(self, settings: Settings) -> None:
        self._model = LanguageModel(settings) if settings.llm_url else None
        self._functions: dict[str, Callable[..., Any]] = {}
        if self._model:
            self._functions["rlm_query"] = self._model.rlm_query
        if settings.helpers:
            self._functions |= _offered_by(_load(settings.helpers))
        self._threads = {n: _ThreadPool(n) for n, f in self._functions.items() if not _is_async(f)}

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def is_awaited(self, name: str) -> bool:
        """Return whether a helper is asynchronous. Raises a Refusal if there is no such helper."""
        if name not in self._functions:
            fix = f"Its helpers are: {', '.join(sorted(self._functions)) or 'none'}. "
            if name == "rlm_query":
                fix = "The operator has to set WARMGRAPH_LLM_URL. "
            fix += "A function of your own is served over WS /execute/stream, as the client does."
            raise Refusal("unknown_callback", f'The service has no helper "{name}".', fix)
        return name not in self._threads

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a helper and return its result. A synchronous one runs in a thread."""
        work = partial(self._functions[name], *args, **kwargs)
        if threads := self._threads.get(name):
            return await threads.run(work)
        answer = work()
        return await answer if inspect.isawaitable(answer) else answer

    def explain(self, error: dict[str, str], code: str) -> None:
        """Add the fix to `error`, if the code called a helper that the request did not name."""
        if error["type"] == "NameError":
            names = _UNDEFINED.findall(error["message"])
        elif error["message"].startswith("'await' outside function"):
            names = [name for name in self._functions if f"await {name}(" in code]
        else:
            return
        if names and names[0] in self._functions:
            error["message"] += f'. To call this helper, add "{names[0]}" to `callbacks`'
            error["helper"] = names[0]

    async def close(self) -> None:
        """Close the language model's connections."""
        if self._model:
            await self._model.close()


def _is_async(function: Callable[..., Any]) -> bool:
    forms = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, forms))


def _load(name: str) -> ModuleType:
    """Import a module by its name, as `python -m` would find it, or by the path of its file."""
    try:
        if not name.endswith(".py"):
            sys.path.append(os.getcwd())
            return import_module(name)
        sys.path.append(os.path.dirname(os.path.abspath(name)))  # for the modules beside it
        spec = spec_from_file_location(f"warmgraph_helpers_{Path(name).stem}", name)
        assert spec and spec.loader
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as cause:
        raise SetupError(
            f"Cannot load the helpers in {name}: {type(cause).__name__}: {cause}.",
            "Give --helpers the name of a module that can be imported, or the path of a .py file.",
        ) from None
    return module


def _offered_by(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """Return a module's helpers: what `__all__` lists, or else its own public functions."""
    callables = {name: value for name, value in vars(module).items() if callable(value)}
    if (listed := getattr(module, "__all__", None)) is not None:
        found = {name: value for name, value in callables.items() if name in listed}
    else:
        found = {
            name: value
            for name, value in callables.items()
            if not name.startswith("_")
            and not inspect.isclass(value)
            and getattr(value, "__module__", None) == module.__name__
        }
    if not found:
        raise SetupError(
            f"{module.__file__} offers no helper.",
            "Define a function there, or list one in __all__.",
        )
    return found
