"""One browser and one service for a module. Each test has a tab of its own, which is watched."""

import shutil
import socket

import pytest
from support.needs import lacking
from support.services import RunningService
from support.wheels import build_wheel, only_from

# The bound is only there to end a hang.
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def playwright():
    try:
        from playwright import sync_api
    except ImportError:
        lacking("playwright is not installed")
    sync_api.expect.set_options(timeout=PATIENCE_MS)
    return sync_api


@pytest.fixture(scope="module")
def expect(playwright):
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright):
    """Not for the session: the sync API holds this thread's event loop, which async tests need."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def service(browser, tmp_path_factory):
    """Not the shared one, because these tests edit its ontology."""
    wheels = tmp_path_factory.mktemp("console") / "wheels"
    for version in ("1.0", "1.1"):
        build_wheel(wheels, "leftpad", version)
    with RunningService(grow=0, env=only_from(wheels)) as running:
        yield running


@pytest.fixture(scope="module")
def context(browser, service):
    opened = browser.new_context(base_url=service.url, viewport={"width": 1280, "height": 720})
    opened.set_default_timeout(PATIENCE_MS)
    yield opened
    opened.close()


@pytest.fixture
def page(context, service):
    """Fails the test on a page error, a request to another origin, or the token in a URL."""
    tab, errors, requests, blocked = context.new_page(), [], [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request))
    # Chromium also reports what a policy stopped before it was sent.
    tab.on("requestfailed", lambda request: request.failure == "csp" and blocked.append(request))
    tab.on("requestfailed", lambda request: print(request.url, request.failure))
    yield tab
    tab.close()
    assert errors == []
    urls = [each.url for each in requests if each not in blocked or not each.frame.parent_frame]
    assert [url for url in urls if not url.startswith((f"{service.url}/", "data:"))] == []
    assert [url for url in urls if service.token in url] == []


@pytest.fixture
def enter(page, service):
    """Opens a panel, and signs in."""

    def sign_in(panel, token=service.token):
        page.goto(f"/#{panel}")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    return sign_in


@pytest.fixture
def elsewhere():
    """The address of another origin, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
