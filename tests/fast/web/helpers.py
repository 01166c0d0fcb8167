import os
import shutil
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

from tests.fast.server.helpers import background
from xce import testing

XCE = testing._commands_folder() / "xce"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]


@contextmanager
def dashboard(*options, server=None):
    """Gives the address that `xce web` prints."""
    environment = {**os.environ, **({"XCE_SERVER": str(server)} if server else {})}
    with background(XCE, "web", "--port", "0", *options, env=environment) as process:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield address


def fetch(address, method="GET", **headers):
    """The status, the text and the headers."""
    try:
        response = _DIRECT.open(urllib.request.Request(address, headers=headers, method=method))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode(), response.headers


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("XCE_TEST_CHROMIUM", "chromium"))
    assert path, "Install Chromium, or name it in XCE_TEST_CHROMIUM"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser
