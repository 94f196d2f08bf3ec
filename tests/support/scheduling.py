"""Which tests share an xdist worker, and which go first."""

from collections import defaultdict

import pytest


def group_of(test):
    """The name under which tests are kept together, so that what they share is started once."""
    if chosen := test.get_closest_marker("xdist_group"):
        return chosen.args[0]
    if hasattr(test, "callspec") and "mode" in test.callspec.params:
        return str(test.callspec.params["mode"].service_key)
    return test.nodeid.partition("::")[0]


def longest_first(tests):
    """The tests, marked with their groups. A long group that started last would run alone.

    A group counts as long if it has raised its time-out, and otherwise by its number of tests.
    Groups of only quick tests go last, where they keep every worker busy to the end.
    """
    groups = defaultdict(list)
    for test in tests:
        groups[name := group_of(test)].append(test)
        test.add_marker(pytest.mark.xdist_group(name))
    ordered = sorted(groups.values(), key=_length, reverse=True)
    return [test for group in ordered for test in group]


def _length(group):
    timeouts = [mark.args[0] for test in group for mark in test.iter_markers("timeout")]
    is_slow = any(test.get_closest_marker("slow") for test in group)
    return max(timeouts, default=0), is_slow, len(group)
