"""Replays each CSV log of a folder with `right_size` off and applied, on enough hosts that no job waits.

The logs need the columns `name`, `mem` and `peak_mem`. CPU times are the replay's own: the least of some rounds.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from harness import XCE, machine, run


def replay(log, mode, arguments):
    host = f'slots = {arguments.slots}\nmem = "{arguments.slots * 8}G"\n'
    hosts = "".join(f"[hosts.h{number}]\n{host}" for number in range(arguments.hosts))
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write(f'[cluster]\nright_size = "{mode}"\n{hosts}')
        config.flush()
        runs = [run(XCE, "sim", "run", log, "--config", config.name, "--json") for _ in range(arguments.rounds)]
    facts = min(map(json.loads, runs), key=lambda facts: facts["cpu_s"])
    if facts["max_wait"] or facts["never_ran"]:
        sys.exit(f"Jobs of {log.name} waited; give more --hosts or --slots")
    return facts


def report(log, arguments):
    before, after = (replay(log, mode, arguments) for mode in ("off", "apply"))
    unused_before, unused_after = (each["memory"]["reserved"] - each["memory"]["used"] for each in (before, after))
    cut, undersized = 1 - unused_after / unused_before, after["memory"]["undersized"] / after["jobs"]
    print(
        f"{log.name}: {after['jobs']:,} jobs, unused memory cut by {cut:.1%}, {undersized:.2%} undersized, "
        f"{after['cpu_s'] / before['cpu_s']:.1f} times the CPU",
        flush=True,
    )
    return cut, undersized


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="a folder of *.csv files")
    parser.add_argument("--hosts", type=int, default=100)
    parser.add_argument("--slots", type=int, default=64, help="of each host, which has 8 GB for each")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logs = sorted(arguments.logs.glob("*.csv"))
    if not logs:
        parser.error(f"{arguments.logs} holds no CSV log")
    cuts, undersized = zip(*(report(log, arguments) for log in logs), strict=True)
    print(f"Mean cut {mean(cuts):.1%}, at most {max(undersized):.2%} undersized ({machine()})")


if __name__ == "__main__":
    main()
