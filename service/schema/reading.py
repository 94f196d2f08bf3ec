"""Turns what a caller sent into a request model, or into a refusal that names the wrong field."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ...kg.core.errors import closest
from .refusals import Refusal
from .requests import A_FILE

M = TypeVar("M", bound=BaseModel)

_IN_OUR_WORDS = {"Input should be a valid dictionary or instance of File": A_FILE}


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
