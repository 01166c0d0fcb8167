"""bsub -pack against a real daemon, compared with the same jobs through the Python API."""

import argparse
from pathlib import Path

from api import CONFIG, HEADER, jobs, longest_stall, measured, show
from harness import add_folder_option, machine, private_cluster, run

import xce


def write_pack(batch):
    Path("pack").write_text("".join(f"-J {j['name']} -R '{j['requirement']}' {j['command']}\n" for j in batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    add_folder_option(parser)
    arguments = parser.parse_args()
    count, rounds = arguments.jobs, arguments.rounds
    with private_cluster(arguments.folder, CONFIG.format(hosts=100)):
        client = xce.Client()
        client.submit("sleep 3600", requirement="rusage[solver=1]")
        print(f"{machine()}\n\n{f'{count:,} jobs':<50}{HEADER}")
        batch = jobs(count)
        write_pack(batch)
        with longest_stall() as stall:
            show("bsub -pack, 200 kinds of request", measured(lambda: run("bsub", "-pack", "pack"), rounds))
        show("baseline: the same through submit_many", measured(lambda: client.submit_many(batch), rounds))
        write_pack(job | {"command": f"./simulate-{number}"} for number, job in enumerate(batch))
        show("bsub -pack, each with its own program", measured(lambda: run("bsub", "-pack", "pack"), 1))
        write_pack(job | {"requirement": f"rusage[mem={1 + number},solver=1]"} for number, job in enumerate(batch))
        show("bsub -pack, each with its own -R", measured(lambda: run("bsub", "-pack", "pack"), 1))
        print(f"longest wait of another client during the first pack: {stall() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
