import re
from datetime import date, timedelta

from tests.fast.web.helpers import dashboard, fetch
from tests.fast.web.stage import staged


def test_use_by_user_in_a_chosen_period(tmp_path):
    def work(stage):
        stage.run("user1", "bsub", "-n", "4", "-P", "chip", "sleep 7200")
        stage.cluster.advance(95 * 3600)
        stage.run("user2", "bsub", "-n", "3", "-P", "chip", "sleep 3600")
        stage.cluster.advance(2 * 3600)

    def slot_hours(query):
        text = fetch(f"{address}parts/usage?{query}")[1]
        return re.findall(r'<td class="label"><a [^>]*>(\w+)</a></td>\s*<td class="gauge">.*?<span>(\w+)<', text, re.S)

    with staged(tmp_path, work, hours=100) as sockets, dashboard(server=sockets["user3"]) as address:
        assert slot_hours("") == [("user1", "8"), ("user2", "3")]
        assert slot_hours("period=24h") == [("user2", "3")]
        assert slot_hours("by=project") == [("chip", "11")]
        first, last = (date.today() - timedelta(days) for days in (6, 2))
        assert slot_hours(f"period=dates&first={first}&last={last}") == [("user1", "8")]
        for dates in (f"first={last}&last={first}", "first=soon", "last=9999-12-31", "first=0001-01-01"):
            assert fetch(f"{address}parts/usage?period=dates&{dates}")[0] == 400
