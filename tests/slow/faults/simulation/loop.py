"""One event loop in virtual time, shared by all simulated processes, any of which can be killed or frozen."""

import asyncio
from collections import deque
from contextvars import Context, ContextVar, copy_context
from heapq import heappop, heappush
from itertools import count

CURRENT = ContextVar("process", default=None)
IS_IN_THREAD = ContextVar("is in a thread", default=False)


class Killed(BaseException):
    """The running process has died in the middle of a step."""


class Process:
    def __init__(self, machine, name):
        self.machine, self.name, self.loop = machine, name, machine.loop
        self.is_alive = True
        self.frozen_until = 0.0
        self.busy_until = 0.0  # its event loop is blocked, and its threads run
        self.open_files = []  # closed when it dies
        self.context = Context()
        self.context.run(CURRENT.set, self)

    def __str__(self):
        return f"{self.machine.name}'s {self.name}"

    def call_later(self, seconds, callback, *args):
        return self.loop.call_later(seconds, callback, *args, context=self.context.copy())

    def start(self, coroutine):
        return self.loop.create_task(coroutine, context=self.context.copy())

    def kill(self):
        """None of its code runs again, not even a `finally`."""
        if self.is_alive:
            self.is_alive = False
            for file in self.open_files:
                file.close()


async def in_thread(work):
    """In place of `xce.cluster.tasks.in_thread`."""
    context = copy_context()
    context.run(IS_IN_THREAD.set, True)
    await asyncio.create_task(work(), context=context)


class Call:
    __slots__ = ("args", "callback", "context", "is_cancelled")

    def __init__(self, callback, args, context):
        self.callback, self.args, self.is_cancelled = callback, args, False
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.is_cancelled = True


class Task(asyncio.Task):
    number = 0

    def __hash__(self):
        """So that a set of tasks has the same order in every run."""
        return self.number


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, on_error):
        self.now = 0.0
        self.steps = 0
        self._on_error = on_error
        self._ready, self._timers, self._numbers = deque(), [], count(1)
        self._tasks = []  # kept, or the collector would run a dead process's `finally` at a time of its own choosing
        self._unrun = []
        self._is_closing = False

    def run_until(self, moment):
        ready, timers = self._ready, self._timers
        while True:
            while ready:
                self._run(ready.popleft())
            if not timers or timers[0][0] > moment:
                self.now = moment
                return
            when, _, call = heappop(timers)
            if not call.is_cancelled:
                self.now = when
                ready.append(call)

    def _run(self, call):
        process = call.context.get(CURRENT)
        if call.is_cancelled:
            return None
        if process and not self._is_closing:
            if not process.is_alive:
                return self._unrun.append(call)
            until = max(process.frozen_until, 0 if call.context.get(IS_IN_THREAD) else process.busy_until)
            if until > self.now:
                return heappush(self._timers, (until, next(self._numbers), call))
        self.steps += 1
        try:
            call.context.run(call.callback, *call.args)
        except Killed:
            pass
        except (Exception, SystemExit) as error:
            self.call_exception_handler({"message": f"{process} raised", "exception": error})

    def close(self):
        """Unwind every task, with all processes dead."""
        self._is_closing = True
        self._ready += [*self._unrun, *(call for _, _, call in self._timers if call.context.get(CURRENT))]
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            for _ in range(len(self._ready)):
                self._run(self._ready.popleft())
        for task in self._tasks:
            task.cancelled() or task.exception()

    # What asyncio needs

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(call := Call(callback, args, context))
        return call

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        call = Call(callback, args, context)
        heappush(self._timers, (max(when, self.now) + 1e-6, next(self._numbers), call))  # time never stands still
        return call

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = Task.__new__(Task)
        task.number = next(self._numbers)
        task.__init__(coroutine, loop=self, context=context)
        self._tasks.append(task)
        return task

    def run_in_executor(self, executor, function, *args):
        async def work():
            await asyncio.sleep(0.02)
            return function(*args)

        return self.create_task(work())

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        if not self._is_closing:
            self._on_error(context["message"], context.get("exception"))

    def add_reader(self, fd, callback):
        CURRENT.get().machine.sockets[fd].set_reader(callback)

    def remove_reader(self, fd):
        CURRENT.get().machine.sockets[fd].set_reader(None)

    def remove_writer(self, fd):
        """A simulated socket is never full."""
