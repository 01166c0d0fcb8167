"""How long `xce why` takes on a large, full cluster, and what the decision trace costs while it is off.

An answer is timed as the daemon gives it: from the question, through the fork, to the last byte of the text.
"""

import argparse
import ast
import gc
import inspect
import json
import random
import statistics
import time

from scale import CLASSES, HOSTS, KINDS_OF_JOB, end, make_controller, submit

from xce.core.scheduler import session
from xce.core.scheduler.inspect import TraceSettings
from xce.core.scheduler.placement import assign, runner
from xce.explain import questions
from xce.explain.forking import Copy, answer_in, in_copy
from xce.model.spec import Request

PENDING = 100_000
ASKED = 20


def requests(dice, classes):
    for number in range(classes):
        tasks, requirement = KINDS_OF_JOB[number % len(KINDS_OF_JOB)]
        yield Request(
            f"user{number % 100}",
            tasks=(tasks, tasks),
            requirements=(requirement.format(dice.randrange(500, 8000)),),
            run_limit=dice.randrange(1, 48) * 1800,
        )


def busy_cluster(hosts, pending, classes):
    """Wide jobs fill most of it, to spare the set-up's time; the mixed ones take the rest, and then queue."""
    dice, controller = random.Random(1), make_controller(hosts)
    for number in range(2 * hosts):
        submit(controller, Request("early", tasks=(15, 15), run_limit=3600 + 60 * (number % 1400)))
    shapes = list(requests(dice, classes))
    while controller.pending < pending or controller.needs_session:
        for _ in range(pending - controller.pending):
            submit(controller, dice.choice(shapes))
        controller.schedule()
        controller.drain()
    return controller, shapes


def ask(controller, job, hosts):
    """Seconds to the answer, and seconds for which the daemon itself would be busy."""
    began = time.perf_counter()
    with Copy(questions.why(controller, job.spec.request.user, job.label, hosts=hosts)) as copy:
        busy = time.perf_counter() - began
        text = answer_in(copy.pipe.readall())
    return time.perf_counter() - began, busy, text


def time_why(controller, show):
    entries = (entry for line in controller._scheduler.pending.classes.values() for entry in line.entries)
    waiting = sorted((entry.job for entry in entries), key=lambda job: job.id)
    jobs = [*waiting[:2], *waiting[:: len(waiting) // ASKED], waiting[-1]]
    print(f"{len(controller.config.hosts):,} hosts, {len(controller.started()):,} running, {len(waiting):,} pending")
    print(f"  {len(jobs)} jobs, from the first in line to the last")
    for hosts in (False, True):
        totals, busy, texts = zip(*(ask(controller, job, hosts) for job in jobs), strict=True)
        print(
            f"  why{' --hosts' * hosts}: median {statistics.median(totals):.2f} s, "
            f"slowest {max(totals):.2f} s; the daemon is held for {statistics.median(busy) * 1000:.0f} ms"
        )
        if show and not hosts:
            print(*texts, sep="\n")


def churn(controller, shapes, sessions):
    """The CPU seconds of each session, while jobs end and as many arrive."""
    dice, spent = random.Random(2), []
    for job in controller.started()[-sessions:]:
        end(controller, job)
        submit(controller, dice.choice(shapes))
        began = time.process_time()
        controller.schedule()
        spent.append(time.process_time() - began)
        controller.drain()
    return spent


class WithoutTracing(ast.NodeTransformer):
    """Folds away the tests for a trace, and with them all that they guard."""

    def visit_If(self, node):
        first = node.test.values[0] if isinstance(getattr(node.test, "op", None), ast.And) else node.test
        if ast.unparse(first) in ("trace", "tracing", "record", "self.trace", "self._trace"):
            node.test = ast.copy_location(ast.Constant(False), node.test)
        return self.generic_visit(node)

    visit_IfExp = visit_If


def recompile(transformer):
    for module in (assign, runner, session):
        names = dict(vars(module))
        exec(compile(transformer.visit(ast.parse(inspect.getsource(module))), module.__file__, "exec"), names)
        for name, original in vars(module).items():
            if inspect.isclass(original) and original.__module__ == module.__name__:
                for method, function in vars(original).items():
                    if inspect.isfunction(function) and function.__code__.co_filename == module.__file__:
                        function.__code__ = getattr(names[name], method).__code__


def time_tracing(hosts, pending, rounds):
    """Every round holds the same sessions, on a copy. Each session counts with its best time, which removes noise."""
    controller, shapes = busy_cluster(hosts, pending, CLASSES // 10)

    def run(transformer, settings=None, sessions=300):
        def work():
            recompile(transformer)
            controller.set_tracing(settings)
            return json.dumps(churn(controller, shapes, sessions))

        return json.loads(in_copy(work))

    pairs = [(run(WithoutTracing()), run(ast.NodeTransformer())) for _ in range(rounds)]
    without, off = (statistics.mean(map(min, zip(*runs, strict=True))) for runs in zip(*pairs, strict=True))
    on = statistics.mean(run(ast.NodeTransformer(), TraceSettings(), 10))
    print(f"A session with {hosts:,} hosts and {pending:,} pending jobs (the best of {rounds} rounds)")
    print(f"  no tracing code: {without * 1e3:.3f} ms; tracing off: {off * 1e3:.3f} ms ({off / without - 1:+.1%})")
    print(f"  tracing all jobs in full: {on * 1e3:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=HOSTS)
    parser.add_argument("--pending", type=int, default=PENDING)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--show", action="store_true", help="print the answers too")
    arguments = parser.parse_args()
    controller, _ = busy_cluster(arguments.hosts, arguments.pending, CLASSES)
    gc.freeze()
    time_why(controller, arguments.show)
    if arguments.rounds:
        time_tracing(arguments.hosts // 10, arguments.pending // 10, arguments.rounds)


if __name__ == "__main__":
    main()
