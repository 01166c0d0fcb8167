"""Backing the journal up, and restoring it."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from xce.client import wire
from xce.cluster.setup import backups
from xce.cluster.setup.local import find_node
from xce.daemon.home import Home
from xce.model.errors import XceError

Folder = Annotated[
    Path | None,
    Parameter(name="--dir", help="The folder of a controller's node. Default: the one your commands go to."),
]


def backup(file: Path, /, *, folder: Folder = None) -> int:
    """Copy every job, script and setting in the journal to a new file. The cluster may be up or down.

    Parameters
    ----------
    file
        Where to write it. Only you can read it.
    """
    if backups.back_up(find_node(folder) or Home(Path(wire.private_home())), file):
        print(f"The journal is backed up in {file}")
        return 0
    print(f"xce: NATS is out of reach. {file} is this controller's own copy, and may lack changes", file=sys.stderr)
    return 1


def restore(file: Path | None = None, /, *, replace: bool = False, folder: Folder = None) -> None:
    """Put a backup in the place of a lost journal. In a cluster of many machines, run it on one controller.

    Parameters
    ----------
    file
        The backup. Without one, a controller rebuilds the lost stream from its own copy.
    replace
        Do it although there is a journal. What happened since the backup is forgotten.
    """
    node = find_node(folder)
    if node is None:
        if file is None:
            raise XceError("Name the backup to restore")
        kept = backups.restore_private(Home(Path(wire.private_home())), file, replacing=replace)
    else:
        from xce.cluster.setup import joining  # a private cluster may lack the libraries

        kept = backups.restore_node(node, file, replacing=replace)
        joining.await_founding(node)
    print(f"The journal is restored from {file or 'the copy on this controller'}")
    if kept:
        print(f"The one that it replaces is kept as {kept}")
