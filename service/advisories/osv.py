"""The fields of an OSV record that decide what it bans, as the OSV schema defines them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

EventKind = Literal["introduced", "fixed", "last_affected", "limit"]


def moment(text: str) -> datetime:
    """Parse one of a record's times, which are in UTC, or raise ValueError."""
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError('write it as a time, such as "2026-01-31T09:30:00Z"') from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _checked_time(text: str) -> str:
    moment(text)
    return text


Time = Annotated[str, AfterValidator(_checked_time)]
Event = Annotated[dict[EventKind, str], Field(min_length=1, max_length=1)]


class _OsvObject(BaseModel, str_strip_whitespace=True):
    """Ignores the fields that it does not know, and takes a null for an absent field."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class OsvRange(_OsvObject):
    """A timeline of the versions in which a flaw came and went."""

    type: Literal["ECOSYSTEM", "SEMVER", "GIT"]
    events: list[Event]

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if not any("introduced" in event for event in self.events):
            raise ValueError('its events need an "introduced", which is "0" for the first version')
        return self


class OsvPackage(_OsvObject):
    """A package's name, and the registry in which it has that name."""

    ecosystem: str
    name: str


class OsvAffected(_OsvObject):
    """The affected versions of one package: those listed, and those in any range."""

    package: OsvPackage | None = None
    ranges: list[OsvRange] = []
    versions: list[str] = []


class OsvRecord(_OsvObject):
    """An OSV record. Its other fields are ignored."""

    id: str = Field(min_length=1, max_length=200)
    modified: Time
    withdrawn: Time | None = None
    summary: str = ""
    affected: list[OsvAffected] = []
