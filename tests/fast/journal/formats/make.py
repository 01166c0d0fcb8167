"""`python -m tests.fast.journal.formats.make` writes a journal of today's format, as SQL, with every kind of record.

Run it once for each new format. The files of earlier formats are never made again: later versions must open them.
"""

import sqlite3
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from tests.fast.core.scheduler.site import Site
from xce.journal import Journal
from xce.journal.schema import APPLICATION_ID, FORMAT_VERSION
from xce.model.blocks import decode_job
from xce.model.changes import UtilisationSample
from xce.model.items import Items, parse_ranges
from xce.model.spec import JobSpec, Program, Request, digest
from xce.model.sweep import Offer, block_key
from xce.protocol.sweeps import SweepSubmission

BEGAN = 1_800_000_000.0
SCRIPT, ENVIRONMENT = b"#!/bin/sh\necho \xff\n", b"HOME=/home/ann\0LANG=C"
CLUSTER = """
[cluster]
admins = ["admin"]
picker = "fairshare"
[resources]
lic.shared = 4
[hosts]
h1 = { slots = 6, mem = "16G", gpus = 2 }
h2 = { slots = 6, mem = "16G" }
h3 = { slots = 1, mem = "16G" }
[queues.normal]
[queues.night]
run_windows = ["08:00-08:03", "20:00-24:00"]
"""
COMMANDS = (
    "user admin badmin hclose h3",
    "user ann bsub -J done -P chips sleep 10",
    "user bob bsub -J failed sleep 500",
    "user ann bsub -J late -W 1 sleep 500",
    "user ann bsub -J 'array[1-9:2,20]%2' sleep 100",
    "user bob bsub -J wide -n 2 -M 2G -R 'span[ptile=1] rusage[mem=1G:duration=60:decay=1,lic=1]' sleep 900",
    "user ann bsub -J pinned -gpu num=1 -R 'affinity[core(1)]' -r -o out.%J sleep 900",
    "user ann bsub -J stopped sleep 900",
    "user bob bsub -J paused -q night sleep 900",
    "user bob bsub -J 'held[1-1000]' -H sleep 1",
    "user ann bsub -J after -w 'done(5) && (exit(2, >1) || !started(9[3]))' sleep 1",
    "user ann bsub -J 'pairs[1-6]' -w 'done(4[*])' -ti -b 23:00 sleep 1",
    "session",
    "finish 2 3",
    "user ann bstop 7",
    "user bob bkill 9[500-1000]",
    "user ann bmod -sp 80 10",
    "user ann brequeue 6",
)


def fill(journal):
    site = Site(CLUSTER, now=BEGAN, utc_offset=0)
    controller = site.controller

    def commit(changes):
        changes.level = UtilisationSample(controller.now, len(controller.started()), controller.pending)
        journal.commit(changes, lineage="0123456789abcdef")

    def sweep(name, items, seconds):
        given = SweepSubmission((b"sleep", seconds), b"/work", ENVIRONMENT, name=name, pieces=items.pieces(), at_once=2)
        chunks = {block_key("ann", key): chunk for key, chunk in items.blocks.items()}
        controller.submit(given.spec("ann", "h1"), {**chunks, digest(ENVIRONMENT): ENVIRONMENT})

    site.cluster.on_commit = commit
    site.do(*COMMANDS)
    sweep("swept", Items.of([b"one", b"two"]), b"1")
    sweep("sweeping", parse_ranges("1-20"), b"50")
    program = Program(b"echo", b"/work", digest(ENVIRONMENT), digest(SCRIPT), (b"\xfe",))
    contents = {digest(content): content for content in (SCRIPT, ENVIRONMENT)}
    controller.submit(JobSpec(Request("ann"), program, "script", hold=True), contents, "ann:key")
    controller.advertise("admin", ["h2"], "render", Offer((b"/opt/render",), "mem > 1"))
    site.do("advance 200s")


def dump(path):
    yield f"PRAGMA application_id = {APPLICATION_ID};\nPRAGMA user_version = {FORMAT_VERSION};"
    with closing(sqlite3.connect(path)) as database:
        for statement in database.iterdump():
            if statement.startswith(('INSERT INTO "live"', 'INSERT INTO "history"')):
                job = decode_job(bytes.fromhex(statement.split("'")[-2]))
                yield f"-- {'A lease of job' if job.chunk else 'Job'} {job.label}, {job.spec.name}: {job.state}"
            yield statement


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal.db")
        with closing(Journal(path)) as journal, chdir("/"):  # jobs record the folder that they came from
            fill(journal)
        with Path(__file__).with_name(f"{FORMAT_VERSION}.sql").open("x") as file:
            file.writelines(f"{statement}\n" for statement in dump(path))


if __name__ == "__main__":
    main()
