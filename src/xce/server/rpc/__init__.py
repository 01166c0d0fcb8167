"""The requests behind the Python API, the dashboard, the report and the metrics.

Who may see what is decided here, never by a client. Long work is cut into pieces, between which others are served.
"""

from xce.server.rpc import events, jobs, submit, summary, usage

HANDLERS = {
    "act": submit.act,
    "submit": submit.submit,
    "events": events.events,
    "job": jobs.job,
    "jobs": jobs.jobs,
    "wait": jobs.wait,
    "cluster": summary.cluster,
    "census": summary.census,
    "hosts": summary.hosts,
    "levels": summary.levels,
    "usage": usage.usage,
}
