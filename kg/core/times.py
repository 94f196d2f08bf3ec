"""Times, as a query's values give them and as the graph states them."""

import re
import time
from datetime import UTC, datetime

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def timestamp(moment: float) -> str:
    """Return a Unix time as ISO 8601 in UTC."""
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def parse_time(text: str) -> float:
    """Return the Unix time of an ISO 8601 date or time, or of an age. Raise ValueError for others.

    A time with no zone is in UTC.
    """
    text = text.strip()
    if age := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])", text):
        return max(time.time() - float(age[1]) * _SECONDS[age[2]], 0)
    # A plus sign that was not escaped in a URL arrives as a space.
    text = re.sub(r"(?<=:\d\d)(\.\d+)? (\d\d:?\d\d)$", r"\1+\2", text[:50])
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("Give 2026-03-01, 2026-03-01T09:30Z, or an age such as 7d.") from None
    return min(max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 0), _LATEST)
