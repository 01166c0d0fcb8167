"""Makes a script and a man page for each b* command.

pip's own wrappers import `re`, which takes longer than a whole command.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPT = """\
#!python
from xce.client.command import main

main("{name}")
"""


class CommandScripts(BuildHookInterface):
    def initialize(self, version, build_data):
        sys.path.insert(0, str(Path(self.root, "src")))
        try:
            from xce.client import battach, blaunch
            from xce.client.command import COMMANDS
            from xce.commands.command import Command
            from xce.commands.help import man_page
            from xce.commands.parsing import Option
            from xce.commands.registry import COMMANDS as OPTION_TABLES
        finally:
            sys.path.pop(0)
        tables = dict(OPTION_TABLES)
        for name, module in (("battach", battach), ("blaunch", blaunch)):
            options = tuple(Option(*row) for row in module.OPTIONS)
            tables[name] = Command(name, module.OPERANDS, module.SUMMARY, None, options)
        self._folder = Path(tempfile.mkdtemp())
        for name in COMMANDS:
            script = self._folder / name
            script.write_text(SCRIPT.format(name=name))
            script.chmod(0o755)
            build_data["shared_scripts"][str(script)] = name
            page = self._folder / f"{name}.1"
            page.write_text(man_page(tables[name], self.metadata.version, COMMANDS))
            build_data["shared_data"][str(page)] = f"share/man/man1/{page.name}"

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self._folder)
