"""Makes a script for each b* command. pip's own wrappers import `re`, which takes longer than a whole command."""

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
            from xce.client.command import COMMANDS
        finally:
            sys.path.pop(0)
        self._folder = Path(tempfile.mkdtemp())
        for name in COMMANDS:
            script = self._folder / name
            script.write_text(SCRIPT.format(name=name))
            script.chmod(0o755)
            build_data["shared_scripts"][str(script)] = name

    def finalize(self, version, build_data, artifact_path):
        shutil.rmtree(self._folder)
