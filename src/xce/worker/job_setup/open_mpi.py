"""The variables and host file that give a job's allocation to Open MPI's mpirun.

Open MPI reads LSF's variables only if it was built against LSF's C library. Version 4 takes its parameters from
OMPI_MCA_*, and version 5 from PRTE_MCA_*. Options on mpirun's command line override both.
"""

from collections.abc import Mapping
from functools import lru_cache

from xce.model.job import Allocation

# Lists the Open MPI entries that XCE added, one per line, so that nested jobs and tasks can tell them from the user's.
_ADDED = b"XCE_MPI_DEFAULTS"

_SLOTS = (b"OMPI_MCA_orte_set_default_slots", b"PRTE_MCA_prte_set_default_slots")
_HOST_FILE = (b"OMPI_MCA_orte_default_hostfile", b"PRTE_MCA_prte_default_hostfile")
_AGENT = (b"OMPI_MCA_plm_rsh_agent", b"PRTE_MCA_plm_ssh_agent")
_WHOLE_NAMES = (b"OMPI_MCA_orte_keep_fqdn_hostnames", b"PRTE_MCA_prte_keep_fqdn_hostnames")
_OVERSUBSCRIBE = {
    b"OMPI_MCA_rmaps_base_oversubscribe": b"1",
    b"PRTE_MCA_rmaps_default_mapping_policy": b":oversubscribe",
}
_NO_OVERSUBSCRIBE = b"OMPI_MCA_rmaps_base_no_oversubscribe"
_NAMES = {*_SLOTS, *_HOST_FILE, *_AGENT, *_WHOLE_NAMES, *_OVERSUBSCRIBE, _NO_OVERSUBSCRIBE}


def without_defaults(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Remove the Open MPI defaults that XCE added for a parent job, unless that job changed them."""
    if _ADDED not in variables:
        return variables
    added = set(variables[_ADDED].split(b"\n"))
    return {name: value for name, value in variables.items() if name != _ADDED and name + b"=" + value not in added}


def host_file(allocation: Allocation) -> bytes | None:
    """Open MPI's host file for a multi-host job. With LSF's, it would use every core of a host that is named once."""
    counts = allocation.tasks_by_host()
    return "".join(f"{host} slots={n}\n" for host, n in counts.items()).encode() if len(counts) > 1 else None


def defaults(tasks: int, path: bytes | None, variables: Mapping[bytes, bytes], *, strict: bool) -> dict[bytes, bytes]:
    """The Open MPI variables to add to `variables`, given the `path` of its host file. The user's own are kept."""
    return _defaults(tasks, path, variables.get(b"LSF_BINDIR"), frozenset(variables.keys() & _NAMES), strict)


@lru_cache(maxsize=1)
def _defaults(
    tasks: int, path: bytes | None, folder: bytes | None, own: frozenset[bytes], strict: bool
) -> dict[bytes, bytes]:
    if path:
        wanted = {_HOST_FILE: path, _AGENT: folder + b"/blaunch" if folder else b"blaunch", _WHOLE_NAMES: b"1"}
    else:
        wanted = {_SLOTS: b"%d" % tasks}
    added = {name: value for names, value in wanted.items() if own.isdisjoint(names) for name in names}
    if not strict and own.isdisjoint([*_OVERSUBSCRIBE, _NO_OVERSUBSCRIBE]):
        added |= _OVERSUBSCRIBE  # so that `mpirun -np 4` works in a job of one slot
    return added | {_ADDED: b"\n".join(map(b"=".join, added.items()))}
