"""The scheduler against a model of the licence server, which knows the true owner of each checkout.

Programs take their tokens late, give them back early, or never take any. Polls take time, during which jobs start and
end. Outsiders come and go just before the server answers, since no scheduler could know of later ones.
"""

import random
from dataclasses import dataclass
from itertools import count

import pytest

from tests.fast.core.scheduler.site import hosts
from tests.fast.licences.farm import LICENCE, Farm, checkout, lmstat

ISSUED = 12


@dataclass(eq=False)
class Held:
    job: int | None
    user: str
    host: str
    tokens: int
    handle: int
    until: float = 1e18


class Model:
    def __init__(self, seed, linger):
        self.dice, self.linger, self.handles = random.Random(seed), linger, count(1)
        self.farm, self.held = Farm(LICENCE + hosts(4, 4, 4)), []
        self.checkouts_made = 0

    @property
    def free(self):
        self.held = [each for each in self.held if each.until > self.farm.cluster.now]
        return ISSUED - sum(each.tokens for each in self.held)

    def running(self):
        return self.farm.controller.started()

    def unclaimed(self, job):
        reserved = sum(hold.amount for hold in job.run.allocation.shared) // 1000
        return reserved - sum(each.tokens for each in self.held if each.job == job.id)

    def act(self):
        dice, farm, running = self.dice, self.farm, self.running()
        job, chance = dice.choice(running) if running else None, dice.random()
        if chance < 0.3 or job is None:
            layout = dice.choice(["", "", "span[ptile=1]"])
            options = f"-n {1 + bool(layout)} -R '{layout} rusage[sim={dice.randint(1, 3)}]'"
            farm.start(options, user=dice.choice(["ann", "ann", "bob"]))
        elif chance < 0.7 and job.state == "RUN" and self.unclaimed(job):
            assert self.free >= 1, "a job was started for a token that the server does not have"
            host = dice.choice(job.run.allocation.buckets).host + dice.choice(["", ".example.org"])
            self.held.append(Held(job.id, job.spec.request.user, host, 1, next(self.handles)))
            self.checkouts_made += 1
        elif 0.7 <= chance < 0.75:
            farm.do(f"{'bstop' if job.state == 'RUN' else 'bresume'} {job.id}")
        elif 0.75 <= chance < 0.8 and not self.linger:
            self.held = [each for each in self.held if each.job != job.id]
        elif chance >= 0.8:
            for each in self.held:
                if each.job == job.id:
                    each.job, each.until = None, farm.cluster.now + self.linger
            farm.do(f"finish {job.id}", "session")
        farm.do("advance 1s")

    def outsiders_act(self):
        """They leave the tokens that running jobs have reserved."""
        dice, outsiders = self.dice, [each for each in self.held if each.host.startswith("desk")]
        if outsiders and dice.random() < 0.4:
            self.held.remove(dice.choice(outsiders))
        elif (tokens := dice.randint(1, 2)) <= self.free - sum(map(self.unclaimed, self.running())):
            self.held.append(Held(None, dice.choice(["ann", "eve"]), "desk", tokens, next(self.handles)))

    def text(self):
        in_use, ending = ISSUED - self.free, f" (linger: {self.linger})" * bool(self.linger)
        lines = [checkout(each.user, each.host, each.handle, each.tokens, ending) for each in self.held]
        self.dice.shuffle(lines)
        return lmstat(ISSUED, in_use, *lines)

    def slow_poll(self):
        began = self.farm.cluster.now
        for _ in range(self.dice.randint(0, 3)):
            self.act()
        text = self.text()
        for _ in range(self.dice.randint(0, 3)):
            self.act()
        self.farm.poll(text, began)

    def truly_free(self):
        return self.free - sum(map(self.unclaimed, self.running()))


@pytest.mark.parametrize("linger", [0, 20])
@pytest.mark.parametrize("seed", [*range(6), 29, 84, 85])
def test_no_token_is_promised_twice_or_counted_twice(seed, linger):
    model = Model(seed, linger)
    for _ in range(40):
        model.slow_poll()
        assert model.truly_free() >= model.farm.split()[3]
        if model.dice.random() < 0.1 and not linger:
            model.farm = model.farm.restarted()
        elif model.dice.random() < 0.1:
            model.farm.reload(model.farm.toml)
        if model.dice.random() < 0.5:
            if model.dice.random() < 0.3:  # time for all that lingers to go
                model.farm.do("advance 21s")
            model.outsiders_act()
            model.farm.poll(model.text(), model.farm.cluster.now)
            in_use, _, others, free = model.farm.split()
            assert in_use + others == ISSUED - model.free
            assert free <= model.truly_free()
            if not linger:  # else a checkout may be an ended job's or its neighbour's, and counts for both
                assert free == model.truly_free()
    assert model.checkouts_made > 5
