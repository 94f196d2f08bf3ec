"""Turns what a caller sent into a request model, or into a refusal that names the wrong field."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ...kg.core.errors import closest
from .refusals import Refusal
from .requests import A_FILE

M = TypeVar("M", bound=BaseModel)

_IN_OUR_WORDS = {"Input should be a valid dictionary or instance of File": A_FILE}
_BYTE_ORDER_MARK = "\ufeff"
_SEND_AN_OBJECT = 'Send one JSON object in UTF-8, such as {"code": "print(1)"}.'


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


_from_json = json.JSONDecoder(parse_constant=_refuse_constant).decode


def read_json(body: bytes, model: type[M]) -> M:
    """Return a JSON body as an instance of `model`, or raise a Refusal."""
    return validate(parse_json(body), model)


def parse_json(body: bytes, what: str = "The body") -> dict[str, Any]:
    """Return the JSON object in `body`, or raise a Refusal that calls it `what`."""
    try:
        content = _from_json(body.decode().removeprefix(_BYTE_ORDER_MARK))
    except (ValueError, RecursionError) as cause:
        why = "it is nested too deeply" if isinstance(cause, RecursionError) else cause
        detail = f"{what} is not JSON: {why}."
        raise Refusal("malformed_json", detail, _SEND_AN_OBJECT) from None
    if not isinstance(content, dict):
        raise Refusal("invalid_request", f"{what} is not a JSON object.", _SEND_AN_OBJECT)
    return content


def refuse_large_code(size: int, limit: int) -> None:
    """Raise a Refusal if a snippet or a snapshot's setup code has more than `limit` bytes."""
    if size > limit:
        detail = f"The code has {size} bytes, and the limit is {limit}."
        raise Refusal("code_too_large", detail, "Send data in `files` or `stdin`.")


def validate(content: dict[str, Any], model: type[M]) -> M:
    """Return `content` as an instance of `model`, or raise a Refusal."""
    if model.model_config.get("extra") == "forbid":
        fields = model.model_fields
        for name in content:
            if name not in fields:
                raise _unknown_field(name[:200], list(fields))
    try:
        return model.model_validate(content)
    except ValidationError as invalid:
        raise invalid_request(invalid.errors()) from None


def _unknown_field(name: str, fields: list[str]) -> Refusal:
    hint = f'Did you mean "{meant}"? ' if (meant := closest(name, fields)) else ""
    fix = f"{hint}The fields are: {', '.join(fields)}."
    return Refusal("unknown_field", f'There is no field "{name}".', fix)


def invalid_request(errors: list[ErrorDetails]) -> Refusal:
    """Return the refusal for pydantic's errors, with a sentence for each of the first five."""
    sentences = [
        f"{'.'.join(map(str, error['loc']))[:200] or 'The body'}: "
        f"{_IN_OUR_WORDS.get(error['msg'], error['msg']).removeprefix('Value error, ')}."
        for error in errors[:5]
    ]
    return Refusal("invalid_request", " ".join(sentences), "Correct it; /docs has each field.")
