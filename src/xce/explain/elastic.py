"""What `xce why` says about elastic hosts: that one is on its way for a job, or why none is."""

import json

from xce.config.schema import Template
from xce.core import Controller, try_new_hosts
from xce.explain.advice import InCopy
from xce.explain.context import live_record
from xce.explain.text import Clock
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef
from xce.model.spec import Request
from xce.util.text import counted, duration, listed

# With any of these, the lack of a host is not what keeps a job waiting.
_NOT_ABOUT_HOSTS = frozenset(
    {
        *(Code.HELD, Code.DEPENDENCY, Code.DEPENDENCY_NEVER, Code.BEGIN_TIME, Code.PRE_EXEC_FAILED, Code.REQUEUED),
        *(Code.ARRAY_LIMIT, Code.JOB_GROUP_LIMIT, Code.SCHEDULING_DELAY, Code.QUEUE_INACTIVE, Code.RUN_WINDOW),
        *(Code.DISPATCH_WINDOW, Code.INVALID, Code.LIMIT, Code.SHARED, Code.LICENCE_SERVER),
    }
)


def outlook(
    controller: Controller, element: JobRef, request: Request, reasons: list[Reason], in_copy: InCopy
) -> tuple[list[str], str]:
    """Notes for a waiting job, and a sentence for its summary if a host is coming or will be requested."""
    config, codes = controller.config, {reason.code for reason in reasons}
    queue = config.queues.get(request.queue)
    if not config.templates or queue is None or codes == {Code.NEW}:
        return [], ""
    is_blocked = bool(codes & _NOT_ABOUT_HOSTS)
    if not queue.templates:
        return [] if is_blocked else [f"No host is requested for it: queue {queue.name} has no templates."], ""
    if controller.feasibility is None:
        return ["No host is requested for it: only a shared cluster has elastic hosts."], ""
    would_not_help = ["No host is requested for it, because another host would not let it start."]
    if is_blocked:
        return would_not_help, ""
    coming, new = json.loads(in_copy(lambda: json.dumps(_templates_in_trial(controller, element))))
    if coming or new:
        clock = Clock(controller.now, controller.utc_offset)
        notes = [_on_its_way(controller, name, clock) for name in coming]
        notes += [_to_be_requested(controller, config.templates[name], clock) for name in new]
        return notes, "A new host would start it." if new else "A host is on its way."
    templates = [config.templates[name] for name in queue.templates]
    fitting = [template for template in templates if controller.feasibility.fits(request, template)]
    if all(controller.feasibility.outlasts(request, template) for template in templates):
        length = request.run_limit or request.run_estimate
        run = (
            f"it may run for {duration(length)}"
            if length
            else f"without -W it counts as {duration(config.assumed_run_time)}"
        )
        lifetime = duration(max(template.lifetime or 0 for template in templates))
        return [f"No host is requested for it: {run}, and a host lasts under {lifetime}. Give it a shorter -W."], ""
    if not fitting:
        return [f"No host is requested for it: it does not fit the hosts of {listed(list(queue.templates))}."], ""
    failures = {each.name: controller.elastic_state.failures.get(each.name) for each in fitting}
    notes = [f"The latest failure of template {name}: {each.why}." for name, each in failures.items() if each]
    return [*(_at_maximum(controller, template) for template in fitting), *notes], ""


def _templates_in_trial(controller: Controller, element: JobRef) -> tuple[list[str], list[str]]:
    """The templates of the hosts on which a trial starts the job: those on their way, and those yet to be requested."""
    demand = try_new_hosts(controller, despite_backoff=True)
    job = live_record(controller, element)
    hosts = job.run.allocation.tasks_by_host() if job and job.run else {}
    coming, new = ({each[host] for host in hosts if host in each} for each in (demand.expected, demand.new))
    return sorted(coming), sorted(new)


def _on_its_way(controller: Controller, template: str, clock: Clock) -> str:
    requests = controller.elastic_state.requests.values()
    request = next(each for each in requests if each.template.name == template and each.expected)
    said = f" The latest from there: {request.note.rstrip('.')}." if request.note else ""
    if not said and (failure := controller.elastic_state.failures.get(template)):
        said = f" Its latest failure: {failure.why.rstrip('.')}."
    return (
        f"A host of template {template} is on its way: provider {request.provider.name} was asked at "
        f"{clock.at(request.time)} (request {request.key}), and has until {clock.at(request.deadline)}.{said}"
    )


def _to_be_requested(controller: Controller, template: Template, clock: Clock) -> str:
    if failure := controller.elastic.backoff(template.name):
        return (
            f"A host of template {template.name} would start it, but {failure.why.rstrip('.')}. After "
            f"{counted(failure.count, 'failure')} in a row, XCE asks again at {clock.at(failure.retry_at)}."
        )
    interval = duration(controller.config.providers[template.provider].interval)
    earlier = controller.elastic_state.failures.get(template.name)
    failed = f" Its latest failure: {earlier.why.rstrip('.')}." if earlier else ""
    return (
        f"XCE will ask provider {template.provider} for a host of template {template.name} within {interval}.{failed}"
    )


def _at_maximum(controller: Controller, template: Template) -> str:
    policy, provider = controller.elastic, controller.config.providers[template.provider]
    if policy.room(template):
        return f"The hosts of template {template.name} that may still be requested would not start it now."
    size = sum(
        len(each.held) + each.unnamed for each in policy.state.requests.values() if each.template.name == template.name
    )
    is_own = size >= template.max_hosts
    whose, most = (
        (f"Template {template.name}", template.max_hosts)
        if is_own
        else (f"Provider {provider.name}", provider.max_hosts)
    )
    counting = (
        each
        for each in policy.state.requests.values()
        if (each.template.name == template.name if is_own else each.provider.name == provider.name)
    )
    unknown = sum(each.unnamed for each in counting if each.has_failed or each.is_cancelled)
    why = f" That includes {counted(unknown, 'machine')} that a failed request may have started." if unknown else ""
    return f"{whose} is at its maximum of {counted(most or 0, 'host')}, so no other is requested.{why}"
