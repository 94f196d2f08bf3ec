"""The process in which large request bodies are parsed. `parsing.Parser` starts it."""

import gc
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .reading import refuse_large_code
from .refusals import Refusal
from .requests import Message


def compacted(value: Any, max_code_bytes: int) -> Any:
    """Return a request, or a tuple that has some, in the form that the service loads quickly."""
    if type(value) is tuple:
        return tuple(compacted(each, max_code_bytes) for each in value)
    for field in ("code", "setup"):
        refuse_large_code(len(getattr(value, field, "")), max_code_bytes)
    return value.compacted() if isinstance(value, Message) else value


def _answer_one() -> None:
    read, body, arguments, max_code_bytes = pickle.load(sys.stdin.buffer)
    try:
        answer = None, compacted(read(body, *arguments), max_code_bytes)
    except Refusal as refusal:
        answer = (refusal.code, refusal.detail, refusal.fix), None
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def main() -> None:
    """Answer the service's questions until it closes the pipe."""
    with suppress(OSError):  # if the host runs out of memory, this goes before the service
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # it would take most of the time for a body with millions of objects
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            _answer_one()
            gc.collect()


if __name__ == "__main__":
    main()
