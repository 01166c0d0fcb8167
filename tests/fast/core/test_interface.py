"""The core's public interface: `Queries` only reads, and `Controller` counts every request to write."""

import ast
from pathlib import Path

import pytest

import xce
from tests.fast.core.scheduler.site import Site
from xce.core import Controller, Queries
from xce.model.errors import XceError
from xce.model.selection import JobRef
from xce.protocol.cluster import Cluster

ONE_HOST = "[hosts.h1]\nslots = 1"


def public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


@pytest.mark.parametrize("name", sorted(public_names(Cluster) - public_names(Queries) - {"submit"}))
def test_each_change_that_a_command_can_request_is_counted_even_if_it_fails(name):
    controller = Site(ONE_HOST).controller
    before = controller.write_count
    with pytest.raises(TypeError):
        getattr(controller, name)()
    assert controller.write_count == before + 1


def test_a_submission_is_counted_and_commands_that_only_read_are_not():
    site = Site(ONE_HOST)
    site.shell.execute("bsub sleep 100")
    assert site.controller.write_count == 1
    for line in ("bjobs -l", "bhosts", "bqueues", "busers", "bhist 1", "advance 10"):
        site.shell.execute(line)
    assert site.controller.write_count == 1
    with pytest.raises(XceError):
        site.controller.kill("ann", JobRef(99))
    assert site.controller.write_count == 2


def test_no_other_package_uses_the_controllers_private_attributes():
    private = {name for name in (*vars(Site(ONE_HOST).controller), *dir(Controller)) if name.startswith("_")}
    assert "_scheduler" in private
    root = Path(xce.__file__).parent
    uses = [
        f"{path.relative_to(root)}:{node.lineno}: {ast.unparse(node)}"
        for path in root.rglob("*.py")
        if not path.is_relative_to(root / "core")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private and not node.attr.endswith("__")
        if ast.unparse(node.value) != "self"
    ]
    assert uses == []
