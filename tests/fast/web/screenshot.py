"""`python -m tests.fast.web.screenshot` makes docs/user/dashboard.png."""

import tempfile
from pathlib import Path

from tests.fast.web.helpers import chromium, dashboard
from tests.fast.web.stage import Stage, staged

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        staged(Path(folder), Stage.live_a_day, hours=32) as sockets,
        dashboard(server=sockets["admin"]) as address,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(address + "?period=24h")
        page.wait_for_selector(".loading", state="detached")
        page.screenshot(path=Path(__file__).parents[3] / "docs/user/dashboard.png", full_page=True)
