"""Destinations' secrets, which exist only in the service's environment and its requests."""

import os
import re

from ...kg import Destination
from ..settings import SECRET_PREFIX

_HEADER_VALUE = re.compile(rb"[\x20-\x7e]+")


def secret_of(destination: Destination) -> bytes:
    """Return the value of a destination's header. Raises LookupError, which never quotes it."""
    variable = SECRET_PREFIX + destination.secret.upper().replace("-", "_")
    value = os.fsencode(os.environ.get(variable, "")).strip()
    if not _HEADER_VALUE.fullmatch(value):
        fault = "is not one line of printable ASCII" if value else "is not set"
        raise LookupError(
            f'Destination "{destination.name}" needs the service\'s variable {variable}, '
            f"which {fault}."
        )
    return value


def secret_faults(destinations: list[Destination]) -> list[str]:
    """Return a sentence for each of these destinations whose secret cannot be used."""
    faults = []
    for destination in dict.fromkeys(destinations):
        try:
            if destination.secret:
                secret_of(destination)
        except LookupError as fault:
            faults.append(str(fault))
    return faults
