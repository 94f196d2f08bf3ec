"""The plug-in of the separate pytest in which tests/client/test_frameworks.py runs its files.

It is no conftest.py, since the main pytest would load that, and an audit hook cannot be removed.
"""

import os
import socket
import sys
from urllib.parse import urlsplit

import pytest
from warmgraph.client import Client

refused = []


def refuse_all_but_the_service(event, arguments):
    """An audit hook that stops telemetry and model calls before a name is even looked up."""
    if event in ("socket.connect", "socket.sendto"):
        if arguments[0].family == socket.AF_UNIX:
            return
        address = arguments[1][:2]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[:2]
    else:
        return
    service = urlsplit(os.environ["WARMGRAPH_URL"])
    if address != (service.hostname, service.port):
        refused.append(address)
        raise PermissionError(f"These tests reach only their service, and not {address}.")


def pytest_configure():
    sys.addaudithook(refuse_all_but_the_service)


@pytest.fixture(autouse=True)
def refused_addresses():
    """Fail a test that tried another address, even if the library swallowed the error."""
    yield refused
    tried, refused[:] = refused[:], []
    assert tried == []


@pytest.fixture
def wg():
    with Client() as client:
        yield client
