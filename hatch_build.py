"""Adds the b* commands and their man pages to the wheel."""

import runpy
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Commands(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = Path(tempfile.mkdtemp())
        sys.path.insert(0, str(Path(self.root, "src")))
        try:
            self._add_commands(build_data)
            self._add_man_pages(build_data)
        finally:
            sys.path.pop(0)

    def _add_commands(self, build_data):
        build = runpy.run_path(str(Path(self.root, "tools/build_commands.py")))["build"]
        if build(self._folder, "python"):  # the installer replaces #!python
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")  # they do not link to Python
        build_data["shared_scripts"].update({str(path): path.name for path in sorted(self._folder.iterdir())})

    def _add_man_pages(self, build_data):
        from xce.client import battach, blaunch
        from xce.client.command import COMMANDS
        from xce.commands.command import Command
        from xce.commands.help import man_page
        from xce.commands.parsing import Option
        from xce.commands.registry import COMMANDS as OPTION_TABLES

        tables = dict(OPTION_TABLES)
        for name, module in (("battach", battach), ("blaunch", blaunch)):
            options = tuple(Option(*row) for row in module.OPTIONS)
            tables[name] = Command(name, module.OPERANDS, module.SUMMARY, None, options)
        for name in COMMANDS:
            page = self._folder / f"{name}.1"
            page.write_text(man_page(tables[name], self.metadata.version, COMMANDS))
            build_data["shared_data"][str(page)] = f"share/man/man1/{page.name}"

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self._folder)
