"""Tells whether a request that no present host could run would fit once a template's hosts had joined."""

from msgspec.structs import replace

from xce.config.schema import Template
from xce.core.elastic.hosts import MAX_REQUEST, imagined_host, usable_time
from xce.core.scheduler.plugins import Factories
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import ClusterState
from xce.model.spec import Request


class TemplateFeasibility:
    """Keeps idle schedulers that have one request's worth of a template's hosts, with or without the permanent ones."""

    def __init__(self, scheduler: Scheduler, timers: Timers, plugins: Factories) -> None:
        self._scheduler, self._timers, self._plugins = scheduler, timers, plugins
        self._idle: dict[tuple[str, bool], Scheduler] = {}

    def forget(self) -> None:
        """Call when the configuration has changed."""
        self._idle.clear()

    def could_run(self, request: Request) -> bool:
        queue = self._scheduler.config.queues.get(request.queue)
        templates = self._scheduler.config.templates
        return any(self.fits(request, templates[name]) for name in (queue.templates if queue else ()))

    def outlasts(self, request: Request, template: Template) -> bool:
        """Whether a job may run for longer than a new host of this template lasts."""
        usable = usable_time(template)
        return bool(usable and self._scheduler.scheduler_state.calendar.longest(request) > usable)

    def fits(self, request: Request, template: Template) -> bool:
        if self.outlasts(request, template):
            return False
        is_parallel = bool(request.tasks and request.tasks[0] > 1)
        return self._fits(request, template, False) or (is_parallel and self._fits(request, template, True))

    def _fits(self, request: Request, template: Template, with_permanent: bool) -> bool:
        key = template.name, with_permanent
        if key not in self._idle:
            self._idle[key] = self._idle_scheduler(template, with_permanent)
        return not self._idle[key].never(request)

    def _idle_scheduler(self, template: Template, with_permanent: bool) -> Scheduler:
        config = self._scheduler.config
        most = config.providers[template.provider].max_hosts
        count = min(template.max_hosts, MAX_REQUEST, MAX_REQUEST if most is None else most)
        hosts = {name: host for name, host in config.hosts.items() if not host.template} if with_permanent else {}
        hosts |= {host.name: host for host in (imagined_host(template, number) for number in range(count))}
        config = replace(config, hosts=hosts, observers=())
        return Scheduler(config, Timers(self._timers.now), ClusterState(), (), self._plugins)
