"""Prints workload.csv: a made-up week on the cluster of today.toml. The same seed gives the same week."""

import csv
import random
import sys
from datetime import datetime, timedelta

MONDAY = datetime(2024, 3, 4)
LIMITS = (600, 1800, 3600, 2 * 3600, 4 * 3600, 8 * 3600, 12 * 3600, 24 * 3600)
# user: bursts in the week, most jobs in one, sizes, usual minutes, GB for each task, GPUs
HABITS = {
    "genomics": (22, 14, (1, 2, 4), 90, 6, 0),
    "climate": (12, 1, (32, 48, 64), 300, 2, 0),
    "chemistry": (22, 3, (8, 16), 140, 2, 0),
    "vision": (16, 3, (4,), 150, 4, 1),
    "course": (45, 4, (1, 2), 6, 1, 0),
}


def jobs(chance):
    for user, (bursts, most, sizes, minutes, gigabytes, gpus) in HABITS.items():
        for _ in range(bursts):
            day = chance.choices(range(7), weights=(5, 5, 5, 5, 4, 1, 1))[0]
            submit = MONDAY + timedelta(days=day, seconds=int(chance.triangular(7, 21, 11) * 3600))
            tasks = chance.choice(sizes)
            for _ in range(chance.randint(1, most)):
                submit += timedelta(seconds=chance.randint(1, 90))
                run = min(LIMITS[-1], 30 + int(chance.lognormvariate(0, 0.6) * minutes * 60))
                limit = next((limit for limit in LIMITS if limit >= run * chance.uniform(1.1, 3)), LIMITS[-1])
                queue = "short" if limit <= 1800 else "normal"
                yield submit, run, limit, tasks, f"{tasks * gigabytes}G", gpus, user, queue


if __name__ == "__main__":
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(("id", "submit", "run", "limit", "tasks", "mem", "gpus", "user", "queue"))
    rows.writerows((number, *job) for number, job in enumerate(sorted(jobs(random.Random(1))), 1))
