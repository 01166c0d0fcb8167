"""Imports which hosts' elims report each dynamic resource, and the settings for elims."""

from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import whole


def read_elim_location(site: Site, name: str, location: Setting, instances: list[tuple[str, list[str]]]) -> None:
    """`instances` has each instance's location as it is written, and its hosts."""
    resource = site.resources[name]
    placed = [host for _, hosts in instances for host in hosts]
    if not placed and site.hosts:
        raise ValueError("it names no host of this cluster")
    pools = [(where, hosts) for where, hosts in instances if where == "all" or (where != "default" and len(hosts) > 1)]
    if pools and resource["type"] == "number":
        where, hosts = pools[0]
        resource["shared"] = 0
        if where.split()[0] != "all":
            resource["elim_hosts"] = hosts
        if len(instances) > 1:
            location.note_difference(f"XCE has one pool for all hosts, with the value that [{where}] reports")
        elif set(hosts) != site.hosts.keys():
            location.note_difference("XCE shares a resource among all hosts or none, so jobs on any host may use it")
        return
    if pools:
        location.note_difference("XCE shares only numbers, so each of these hosts' own elim must report it")
    if set(placed) != site.hosts.keys():
        resource["elim_hosts"] = placed


def read_elim_parameters(site: Site, records: list[Record]) -> None:
    """Read the Parameters section of lsf.cluster."""
    for record in records:
        if restarts := record.take("LSF_ELIM_RESTARTS"):
            with restarts.reading() as text:
                site.cluster["elim_restarts"] = whole(text)
        if block_time := record.take("LSF_ELIM_BLOCKTIME"):
            with block_time.reading() as text:
                site.cluster["elim_block_time"] = f"{whole(text)}s"
