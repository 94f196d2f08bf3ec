"""What a machine may lack. A test that needs it is skipped, except in CI, where it fails."""

import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# The first test that uses the wasm rung may wait minutes for its build. They share one worker, so
# that the others do not all wait too.
NEEDS_WASM = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("wasm")]


def lacking(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must not skip this test: {reason}")
    pytest.skip(reason)


def slow_unless(is_quick):
    """The marks for one `pytest.param`, which put it in `make test` or leave it out."""
    return [] if is_quick else [pytest.mark.slow]


def shared_file(name):
    path = CHECKOUT.parent / "shared" / name
    if not path.exists():
        lacking(f"../shared/{name} is not there")
    return path
