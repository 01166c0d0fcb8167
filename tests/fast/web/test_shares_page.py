import re

from tests.fast.web.helpers import dashboard, fetch
from tests.fast.web.stage import staged

CONFIG = """
[hosts.h1]
slots = 1
[projects.big]
[groups.lab]
members = ["user1"]
member_shares = { default = 7 }
[queues.normal]
shares = { lab = 30, default = 10 }
"""


def test_a_queue_with_its_own_shares_has_its_own_table(tmp_path):
    def submit(cluster):
        cluster.run("user1", "bsub", "-P", "big", "-n", "2", "work")
        cluster.run("user2", "bsub", "-P", "mine", "-n", "2", "work")

    with staged(tmp_path, submit, config=CONFIG) as sockets, dashboard(server=sockets["user1"]) as address:
        page = fetch(address + "shares")[1]
        assert fetch(address + "parts/shares")[0] == 200
    assert "<th>Queue normal</th>" in page and "Project, group and user" not in page
    assert re.findall(r'quiet">(\d+)</td>\s*<td class="n">', page) == ["1", "30", "7", "1", "10"]
    assert re.findall(r'jobs\?(user=user\d[^"]*)">user', page) == ["user=user1&amp;project=big", "user=user2"]
