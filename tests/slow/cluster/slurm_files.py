"""The files of a Slurm of one machine, for the tests and the benchmarks."""

import os
from pathlib import Path

_COMMON = """
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MessageTimeout=60
"""


def write(folder, host, settings):
    """Prepares `folder` for the daemons of `host`, and returns the variables that Slurm's programs need."""
    (folder / "slurm.conf").write_text(_COMMON.format(folder=folder, host=host) + settings)
    is_unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    (folder / "cgroup.conf").write_text("IgnoreSystemd=yes\n" if is_unified else "CgroupPlugin=cgroup/v1\n")
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (folder / name).mkdir()
        (folder / name).chmod(0o755)
    return {"SLURM_CONF": str(folder / "slurm.conf")}


def munged_options(folder):
    files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
    return ["--force", *(f"--{option}={folder}/{name}" for option, name in files.items())]
