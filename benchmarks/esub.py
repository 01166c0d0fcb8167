"""The cost of a submission with no server_dir, with one that has no esub, and with a small shell esub."""

import argparse
from pathlib import Path

from api import CONFIG, HEADER, jobs, longest_stall, measured, show
from harness import BIN, add_folder_option, machine, private_cluster, run

import xce

ESUB = '#!/bin/sh\n. "$LSB_SUB_PARM_FILE"\necho "LSB_SUB_PROJECT_NAME=$LSB_SUB_JOB_NAME" >> "$LSB_SUB_MODIFY_FILE"\n'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    add_folder_option(parser)
    arguments = parser.parse_args()
    batch, config = jobs(arguments.jobs), CONFIG.format(hosts=100)
    print(f"{machine()}\n\n{'':<50}{HEADER}")
    for site in ("baseline: no server_dir", "no esub", "an esub"):
        keys = "" if site.startswith("baseline") else 'server_dir = "."\n'
        with private_cluster(arguments.folder, f"[cluster]\n{keys}{config}"):
            if site == "an esub":
                Path("esub").write_text(ESUB)
                Path("esub").chmod(0o755)
            client = xce.Client()
            client.submit("sleep 3600", requirement="rusage[solver=1]")
            show(f"{site}, one bsub", measured(lambda: run(BIN / "bsub", "-H", "true"), 40))
            with longest_stall() as stall:
                show(f"{site}, {len(batch):,} in submit_many", measured(lambda c=client: c.submit_many(batch), 1))
            print(f"longest wait of another client: {stall() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
