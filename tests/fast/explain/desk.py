"""A user's seat at the simulator's shell, and random clusters to sit at."""

import json
import random

from tests.fast.core.scheduler.site import Site
from xce.explain.shell import COMMANDS
from xce.model.job import WAITING
from xce.model.selection import Selection
from xce.sim.shell.shell import Shell

GB = 2**30
THREE_HOSTS = """
[resources]
bigmem.type = "boolean"
lic.shared = 4
[hosts]
h1 = { slots = 8, mem = "16G", model = "A" }
h2 = { slots = 8, mem = "64G", model = "B", resources.bigmem = true }
h3 = { slots = 4, mem = "8G", model = "A", gpus = 2 }
"""
ONE_HOST = '[hosts.h1]\nslots = 4\nmem = "16G"\n'


class Desk(Site):
    def __init__(self, toml=THREE_HOSTS, **options):
        super().__init__(toml, **options)
        self.shell = Shell(self.cluster, COMMANDS)

    def json(self, line):
        (text,) = self.do(f"{line} --json").splitlines()
        return json.loads(text)

    def why(self, job, more=""):
        return self.json(f"why '{job}' {more}")

    def commands(self, job):
        return [advice["command"] for advice in self.why(job)["advice"]]

    def waiting(self):
        return list(self.controller.select(Selection(states=WAITING)))


REQUIREMENTS = [
    "",
    "rusage[mem={mem}G]",
    "rusage[mem={mem}G] span[hosts=1]",
    "rusage[mem={little}G/task]",
    "select[model==A] rusage[mem={mem}G]",
    "select[mem>{mem}000]",
    "span[ptile=2]",
    "span[block=2] same[model]",
    "rusage[lic={little}]",
    "{{select[model==B] rusage[mem={mem}G]}} || {{rusage[lic={little}]}}",
    "1*{{rusage[mem={mem}G]}} + {{select[model==A]}}",
]
OPTIONS = ["", "", "", "", "-x", "-m h1", "-H", "-b 3:00", "-gpu num=2", "-J 'a[1-4]%2'", "-J 'b[1-3]'", "-w 'done(1)'"]


def random_toml(dice):
    hosts = "".join(
        f'[hosts.h{n}]\nslots = {dice.choice([2, 4, 8])}\nmem = "{dice.choice([8, 16, 32])}G"\n'
        f'model = "{dice.choice("AB")}"\ngpus = {dice.choice([0, 0, 2])}\n'
        for n in range(1, dice.randint(2, 4) + 1)
    )
    return f"""
        [cluster]
        picker = "{dice.choice(["fcfs", "fcfs", "fairshare", "smallest"])}"
        backfill = "{dice.choice(["easy", "easy", "easy", "none", "greedy"])}"
        reservation_depth = {dice.choice([1, 1, 3])}
        [resources]
        lic.shared = 3
        [queues.normal]
        default = true
        when_preempted = "{dice.choice(["suspend", "requeue"])}"
        [queues.high]
        priority = 50
        preempts = {dice.choice(["[]", "['normal']"])}
        [queues.night]
        run_windows = "22:00-23:00"
        [limits.each]
        per = {dice.choice(["'user'", "['user', 'host']"])}
        {dice.choice(["slots = 6", "jobs = 2", "slots = 100"])}
        {hosts}"""


def random_submission(dice):
    requirement = dice.choice(REQUIREMENTS).format(mem=dice.choice([2, 6, 12, 24, 40]), little=dice.randint(1, 4))
    return (
        f"user {dice.choice(['ann', 'bob', 'cy'])} bsub -n {dice.choice([1, 2, 2, 4, 6, 10])} "
        f"-q {dice.choice(['normal'] * 8 + ['high', 'high', 'night'])} {dice.choice(['', '-W 30', '-W 90', '-W 240'])} "
        f'{dice.choice(OPTIONS)} -R "{requirement}" work'
    )


def random_desk(seed, prepare=lambda desk: None, jobs=14):
    """Just after a session. Submissions that are refused, such as a compound of one task, are simply lost."""
    dice = random.Random(seed)
    desk = Desk(random_toml(dice))
    prepare(desk)
    for _ in range(jobs):
        desk.shell.execute(random_submission(dice))
        if dice.random() < 0.4:
            desk.do(f"advance {dice.choice([1, 5, 20])}m")
    desk.do("session")
    return desk
