"""`xce backup` and `xce restore`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from xce.admin import backup as backups
from xce.client import site, wire
from xce.cluster.admin.local_node import find_node
from xce.model.errors import XceError
from xce.server.process.home import Home
from xce.util.text import counted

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
    if backups.back_up(find_node(folder) or _private_home(), file):
        print(f"The journal is backed up in {file}")
        return 0
    print(f"xce: NATS is unreachable. {file} is this controller's own copy, and may lack changes", file=sys.stderr)
    return 1


def restore(
    file: Path | None = None, /, *, replace: bool = False, private: bool = False, folder: Folder = None
) -> None:
    """Restore the journal from a backup. In a shared cluster, run it on one controller.

    Parameters
    ----------
    file
        The backup. Without one, a controller rebuilds the lost stream from its own copy.
    replace
        Replace an existing journal. Changes since the backup are lost.
    private
        Put the backup of a shared cluster into your private one, where every user's waiting jobs run as you.
    """
    node = find_node(folder)
    if node and private:
        raise XceError(f"--private needs a private cluster, and this would act on the node {node.name}. Set XCE_HOME")
    if node is None:
        if file is None:
            raise XceError("Name the backup to restore")
        site.check_allowed()
        home = _private_home()
        restored = backups.restore_private(home, file, replacing=replace, from_shared=private)
        where = f"the private cluster in {home.path}"
    else:
        from xce.cluster.admin import join  # a private cluster may lack the libraries

        restored = backups.restore_node(node, file, replacing=replace)
        where = f"the cluster {node.settings.cluster}"
        try:
            join.await_bootstrap(node)
        except XceError:
            _print_losses(restored, is_shared=True)  # the node keeps retrying, so these losses will still happen
            raise
    print(f"The journal is restored from {file or 'the copy on this controller'}, for {where}")
    if file:
        _print_losses(restored, is_shared=node is not None)


def _private_home() -> Home:
    if warning := site.bypass_warning():
        print(f"xce: {warning}", file=sys.stderr)
    return Home(Path(wire.private_home()))


def _print_losses(restored: backups.Restored, *, is_shared: bool) -> None:
    if restored.kept:
        print(f"The previous journal is kept as {restored.kept}")
    losses = restored.losses
    if losses is None:
        fate = "are killed, and logged by the leader" if is_shared else "continue unlisted, and are logged"
        print(f"Changes after the backup are unknown. Newer jobs that still run {fate}")
        print("Their ids are not reused. The ids of other jobs that are newer than the backup may be reused")
        return
    if ids := losses.new_ids:
        print(f"Lost: {counted(len(ids), 'job')} submitted after the backup. The next job id is {ids.stop}")
    if losses.running:
        fate = "Killed" if is_shared else "Left running"
        print(f"{fate}: {counted(len(losses.running), 'job')} that started after the backup")
    if restored.lost_jobs:
        print(f"Those that had not finished are listed in {restored.lost_jobs}")
