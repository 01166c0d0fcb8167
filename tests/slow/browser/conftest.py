import pytest

from tests.fast.web.conftest import address  # noqa: F401
from tests.fast.web.helpers import chromium
from tests.slow.cluster.conftest import pytest_runtest_makereport  # noqa: F401


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, address):  # noqa: F811
    """The test fails if a script fails, the content policy blocks anything, or anything is fetched from elsewhere."""
    faults = []
    with browser.new_context(base_url=address, permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request))
        yield page
    assert not faults
