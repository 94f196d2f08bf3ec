"""The ontology's rules on which capability a piece of code needs."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from .store import QuadStore
from .terms import local_name


@dataclass(frozen=True, slots=True)
class CodeRule:
    """One :CodeRule. Code needs `capability` if it meets every condition that the rule has."""

    capability: str
    imports: frozenset[str]
    name: re.Pattern[str] | None
    text: re.Pattern[str] | None
    variable: re.Pattern[str] | None


def read_code_rules(store: QuadStore) -> list[CodeRule]:
    """Return the rules that code_rules.rq lists, with their patterns compiled."""
    rules: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in store.select("code_rules"):
        rules[row["rule"].value][local_name(row["property"].value)].append(row["value"].value)
    return [
        CodeRule(
            capability=local_name(rule["needsCapability"][0]),
            imports=frozenset(rule["onImport"]),
            name=any_of(rule["onName"]),
            text=any_of(rule["onText"]),
            variable=any_of(rule["onVariable"]),
        )
        for rule in rules.values()
    ]


def any_of(patterns: Collection[str]) -> re.Pattern[str] | None:
    """Compile one pattern that matches what any of `patterns` does. Return None for none."""
    return re.compile("|".join(f"(?:{each})" for each in patterns)) if patterns else None
