"""SandboxFusion's request, and its translation into ours."""

import glob
from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from .paths import relative_path
from .reading import read_json, validate
from .refusals import Refusal
from .requests import ExecuteRequest

# verl hangs up 10 s after the two timeouts together. A 504 that comes sooner is tried again.
_GRACE_S = 8
NO_LIMIT_MB = 4096
_IGNORED_FILE_MARK = "IGNORE_THIS_FILE"


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_NUMBER = BeforeValidator(_refuse_boolean)


class RunCodeRequest(BaseModel):
    """SandboxFusion's request. Other fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    code: str
    language: str = "python"
    run_timeout: Annotated[float, Field(gt=0, le=600), _NUMBER] = 10
    compile_timeout: Annotated[float, _NUMBER] = Field(
        10, description=f"The run may also queue for {_GRACE_S} s more than this."
    )
    memory_limit_MB: Annotated[int, _NUMBER] = Field(
        -1, description=f"0 or less gives {NO_LIMIT_MB}."
    )
    stdin: str | None = None
    files: dict[str, str | None] = Field(default_factory=dict, description="In base64.")
    fetch_files: list[str] = Field(default_factory=list, max_length=100)


class RunCodeTerms(NamedTuple):
    """What the route needs of a request besides the run."""

    wait_s: float  # for a turn
    wanted: dict[str, str]  # the normal form of each path to fetch


class Untranslatable(NamedTuple):
    """The refusal for a request that is valid for SandboxFusion, and not here."""

    code: str
    detail: str
    fix: str


def read_run_code(
    body: bytes, most_s: float
) -> tuple[RunCodeTerms, ExecuteRequest | Untranslatable]:
    """Return a request's terms and its run, whose default timeout is held to `most_s`."""
    given = read_json(body, RunCodeRequest)
    terms = RunCodeTerms(max(given.compile_timeout, 0) + _GRACE_S, _normalised(given.fetch_files))
    has_timeout = "run_timeout" in given.model_fields_set
    fields = {
        "code": given.code,
        "language": given.language[:200],
        "stdin": given.stdin or "",
        "timeout_s": given.run_timeout if has_timeout else min(given.run_timeout, most_s),
        "fetch": [glob.escape(path) for path in dict.fromkeys(terms.wanted.values())],
        "files": {
            path: {"base64": content}
            for path, content in given.files.items()
            if content is not None and _IGNORED_FILE_MARK not in path
        },
    }
    if given.compile_timeout > 0:
        fields["compile_timeout_s"] = min(given.compile_timeout, 600)
    if given.memory_limit_MB > 0:
        fields["memory_mb"] = max(given.memory_limit_MB, 8)
    try:
        return terms, validate(fields, ExecuteRequest)
    except Refusal as refusal:
        return terms, Untranslatable(refusal.code, refusal.detail, refusal.fix)


def _normalised(paths: list[str]) -> dict[str, str]:
    """Map each path to its normal form. One outside the work directory counts as missing."""
    found = {}
    for path in paths:
        with suppress(ValueError):
            found[path] = relative_path(path)
    return found
