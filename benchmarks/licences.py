"""The CPU time of one poll of a licence server: parsing lmstat's output, and pairing its checkouts with jobs.

Nine checkouts in ten are made by running jobs, 32 to a host, and the rest by outsiders. The baseline is the session
that starts those jobs.
"""

import argparse
import time

from harness import machine

from xce.config import read_config
from xce.core import Controller
from xce.model.spec import JobSpec, Program, Request
from xce.server.licences.lmstat import read_lmstat
from xce.sim.history import MemoryHistory


def cpu_time(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def lmstat(issued, holders):
    lines = [
        f"    {user} {host}.example.org /dev/tty (v2.0) (lic/27000 {handle}), start Fri 10/20 9:05\n"
        for handle, (user, host) in enumerate(holders)
    ]
    totals = f"Users of sim:  (Total of {issued} licenses issued;  Total of {len(lines)} licenses in use)\n"
    return totals + "".join(lines)


def measure(checkouts, users):
    hosts = f'[hosts."n[1-{checkouts // 32 + 1}]"]\nslots = 32\n'
    config = read_config(f'{hosts}[resources.sim.flexlm]\ncommand = "-"\n'.encode(), "xce.toml")
    controller = Controller(config, MemoryHistory(), 0, polls_licences=True)
    controller.report_licence("sim", read_lmstat(lmstat(checkouts, []), ["sim"])["sim"], 0)
    for number in range(checkouts * 9 // 10):
        request = Request(user=f"user{number % users}", requirements=("rusage[sim=1]",))
        controller.submit(JobSpec(request, Program(b"true")), {})
    session, _ = cpu_time(controller.schedule)
    holders = [(job.spec.request.user, job.run.allocation.buckets[0].host) for job in controller.started()]
    holders += [(f"outsider{number}", f"desk{number}") for number in range(checkouts // 10)]
    parsing, results = cpu_time(read_lmstat, lmstat(checkouts, holders), ["sim"])
    first, later = (cpu_time(controller.report_licence, "sim", results["sim"], 0)[0] for _ in range(2))
    (status,) = controller.licences()
    assert (status.in_use, status.reserved, status.others) == (checkouts * 9 // 10, 0, checkouts // 10)
    times = (f"{seconds * 1000:>7.1f} ms ({seconds / session:.2f})" for seconds in (parsing, first, later))
    print(f"{checkouts:>9,} {users:>5} {session * 1000:>7.1f} ms", *times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkouts", type=int, nargs="+", default=[1000, 10_000])
    print(f"{machine()}\ncheckouts users    session           parsing     first pairing     later pairing")
    for size in parser.parse_args().checkouts:
        for user_count in (1, 100):
            measure(size, user_count)
