"""Imports the site's hooks: LSF_SERVERDIR as `server_dir`, and LSB_ESUB_METHOD as `esub_method`."""

import os
from pathlib import Path
from string import Template

from xce.config import values as v
from xce.import_lsf.settings import Record
from xce.import_lsf.site import Site

_HOOKS = ("esub", "esub.*", "epsub", "epsub.*", "elim", "elim.*")


def read_hooks(site: Site, record: Record, conf: Path) -> None:
    """`record` is lsf.conf, and `conf` its folder."""
    setting, method = record.take("LSF_SERVERDIR"), record.take("LSB_ESUB_METHOD")
    record.accept("LSB_SUB_COMMANDNAME")  # an esub always gets the command
    record.accept("LSB_PACK_MESUB")  # and runs for each job of a pack
    conf = Path(os.path.abspath(conf))
    if setting:
        written = Template(setting.text).safe_substitute({key: each.text for key, each in record.settings.items()})
        named = Path(os.path.abspath(conf / written))
        # In a copy of a site's files, the paths that they name are often not there.
        copies = [conf / named.name, conf.parent / named.name, *_installed(conf)]
        folder = named if os.path.isdir(named) else next(filter(_has_hooks, copies), named)
        if not os.path.isdir(folder):
            setting.note_difference("it is not a folder here, and no job can be submitted from a host that lacks it")
        elif os.path.exists(folder / "eexec"):
            setting.note_difference("XCE does not run its eexec")
    elif len(found := list(filter(_has_hooks, _installed(conf)))) == 1:  # profile.lsf usually sets it
        folder = found[0]
    else:
        if method:
            method.drop("lsf.conf has no LSF_SERVERDIR; set server_dir and esub_method under [cluster]")
        return
    site.cluster["server_dir"] = str(folder)
    if method:
        with method.reading() as text:
            site.cluster["esub_method"] = list(v.names(text.strip("'").split()))


def _installed(conf: Path) -> list[Path]:
    """The folders that LSF installs as LSF_TOP/VERSION/PLATFORM/etc."""
    return sorted(conf.parent.glob("[0-9]*.*/*/etc"))


def _has_hooks(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _HOOKS)
