import re
from urllib.parse import quote

import pytest

from tests.fast.web.helpers import dashboard, fetch
from tests.fast.web.stage import staged

CONFIG = """
[hosts.host1]
slots = 200
"""


def submit_jobs(stage):
    stage.run("user1", "bsub", "-J", "arr[1-100]", "sleep 1")  # 1: finished
    stage.run("user1", "bsub", "-J", "20240117", "sleep 1")  # 2
    stage.run("user1", "bsub", "-J", "[1-2]", "sleep 1.5")  # 3: goes by its command
    stage.run("user1", "bsub", "echo x[63]")  # 4
    stage.cluster.advance(60)
    stage.run("user1", "bsub", "-H", "-J", "Arr[1-100]", "sleep 1")  # 5: one record
    stage.run("user1", "bsub", "-H", "-J", "5", "sleep 1")  # 6
    stage.run("user2", "bsub", "-H", "-J", "[1-70]", "secret")  # 7


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with (
        staged(tmp_path_factory.mktemp("search"), submit_jobs, config=CONFIG) as sockets,
        dashboard(server=sockets["user1"]) as printed,
    ):
        yield printed


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("arr[63]", ["5[63]", "1[63]"]),
        ("arr[99-200]", ["5[99-100]", "1[100]", "1[99]"]),
        ("arr[*]", ["5", "1"]),
        ("arr[101]", []),
        ("arr[9-1]", []),
        ("1[63]", ["1[63]"]),
        ("5[63]", ["5[63]"]),
        ("7[63]", ["7[63]"]),
        ("x[63]", ["4"]),
        ("20240117", ["2"]),
        ("5", ["5", "6", "3"]),
        ("#5", ["5"]),
        ("sleep 1.5", ["3"]),
        ("secret", []),
        ("secret[63]", []),
    ],
)
def test_search_finds_elements_ids_and_numeric_names(address, text, labels):
    page = fetch(f"{address}jobs?user=all&q={quote(text)}")[1]
    assert re.findall(r'<td class="label"><a [^>]*>([^<]*)', page) == labels
