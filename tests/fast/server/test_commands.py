from xce.client import command
from xce.commands import registry


def test_every_command_has_a_script():
    assert sorted(command.COMMANDS) == sorted([*registry.COMMANDS, "battach", "blaunch"])
