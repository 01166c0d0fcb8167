from functools import partial
from unittest.mock import patch

from tests.fast.licences.farm import TWO_HOSTS, checkout, lmstat
from tests.fast.web.helpers import dashboard, fetch
from tests.fast.web.stage import staged
from xce.core import Controller
from xce.server.licences.lmstat import read_lmstat


def test_a_waiting_jobs_page_names_the_outsiders_as_text(tmp_path):
    def prepare(stage):
        text = lmstat(3, 3, checkout("<b>eve", "desk", 1, 2), "    1 RESERVATION for GROUP dv (lic1/27000)\n")
        stage.cluster.controller.report_licence("sim", read_lmstat(text, ["sim"])["sim"], stage.cluster.now)
        stage.run("user1", "bsub", "-R", "rusage[sim=1]", "work")

    with (
        patch("xce.sim.virtual.Controller", partial(Controller, polls_licences=True)),
        staged(tmp_path, prepare, config=TWO_HOSTS) as sockets,
        dashboard(server=sockets["user1"]) as address,
    ):
        page = fetch(address + "parts/why/1")[1]
    holders = page.partition("Other holders of its licences")[2]
    assert "&lt;b&gt;eve@desk: 2 of sim" in holders and "outside XCE" in holders
    assert "reserved by the licence server for GROUP dv" in holders
