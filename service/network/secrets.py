"""Destinations' secrets, which exist only in the service's environment and its requests."""

import os
import re

from ...kg import Ontology
from ..settings import SECRET_PREFIX

_HEADER_VALUE = re.compile(rb"[\x20-\x7e]+")


def secret_of(destination: str, secret: str) -> bytes:
    """Return the value of a destination's `:secret`. Raises LookupError, which never quotes it."""
    variable = SECRET_PREFIX + secret.upper().replace("-", "_")
    value = os.fsencode(os.environ.get(variable, "")).strip()
    if not _HEADER_VALUE.fullmatch(value):
        fault = "is not one line of printable ASCII" if value else "is not set"
        raise LookupError(
            f'Destination "{destination}" needs the service\'s variable {variable}, which {fault}.'
        )
    return value


def secret_faults(ontology: Ontology) -> list[str]:
    """Return a sentence for each destination whose secret cannot be used."""
    faults = []
    for destination, secret in ontology.secrets.items():
        try:
            secret_of(destination, secret)
        except LookupError as fault:
            faults.append(str(fault))
    return faults
