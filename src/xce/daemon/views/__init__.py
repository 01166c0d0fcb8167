"""The requests behind the Python API, the dashboard, the report and the metrics.

Who may see what is decided here, never by a client. Long work is cut into pieces, between which others are served.
"""

from xce.daemon.views import acting, census, events, jobs, usage

HANDLERS = {
    "act": acting.act,
    "submit": acting.submit,
    "events": events.events,
    "job": jobs.job,
    "jobs": jobs.jobs,
    "wait": jobs.wait,
    "cluster": census.cluster,
    "census": census.census,
    "hosts": census.hosts,
    "levels": census.levels,
    "usage": usage.usage,
}
