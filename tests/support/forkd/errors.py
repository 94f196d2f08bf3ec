"""A handler's refusals, which go out as {"error": text}."""

import re
from contextlib import contextmanager

from .machine import MachineError


class Refusal(Exception):
    def __init__(self, status, text):
        super().__init__(text)
        self.status, self.body = status, {"error": text}


def refuse_if(condition, status, text):
    if condition:
        raise Refusal(status, text)


def check_tag(text, field="tag"):
    is_tag = re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text)
    refuse_if(not is_tag, 400, f"{field} must be 1-64 chars, ASCII alnum or dash/underscore")


def find(table, kind, name):
    found = table.get(name)
    refuse_if(found is None, 404, f"{kind} {name} not found")
    return found


@contextmanager
def failing_as(step):
    try:
        yield
    except MachineError as cause:
        raise Refusal(500, f"{step}: {cause}") from None
