from xce.client import command
from xce.lsf import commands


def test_every_command_has_a_script():
    assert sorted(command.COMMANDS) == sorted([*commands.COMMANDS, "battach", "blaunch"])
