"""Applies a new configuration to the parts of the core. A part that keeps something derived from it is told here."""

from copy import deepcopy

from xce.config.schema import Config
from xce.core.wiring import Parts
from xce.model.errors import XceError


def apply_config(parts: Parts, config: Config) -> None:
    """Apply a whole configuration. If the scheduler refuses it, the cluster's state stays as it was."""
    before, state, saved = parts.scheduler.config, parts.cluster_state, deepcopy(parts.cluster_state)
    defaults = parts.scheduler.resolver.request_defaults
    parts.administration.drop_overridden(before, config)
    try:
        parts.scheduler.reconfigure(config)
    except XceError:
        for field in saved.__struct_fields__:
            setattr(state, field, getattr(saved, field))
        raise
    parts.outbox.changes.cluster_state = state
    if config.unix_members != before.unix_members:
        parts.outbox.changes.unix_members = config.unix_members
    parts.admission.reconfigure()
    if parts.feasibility:
        parts.feasibility.forget()
    if parts.scheduler.resolver.request_defaults != defaults:
        parts.modifier.unresolved = parts.store.ids()[::-1]
        parts.modifier.resolve_waiting(limit=parts.lifecycles.review_limit)
    parts.advance_reservations.reconfigure()
    parts.eligibility.review_scheduling_delays()
    parts.eligibility.reconfigure_reservations()
    parts.growing.review_all()
    parts.job_groups.follow_config()
    parts.group_limits.reconfigured(before)
    parts.owners.review_all()


def apply_host(parts: Parts, config: Config, name: str) -> None:
    """Apply a configuration that adds, changes or removes only this host."""
    before, after = parts.scheduler.config.hosts.get(name), config.hosts.get(name)
    if name == config.name:  # the host hides the cluster's name, which stands for every host
        apply_config(parts, config)
    elif before or after:
        parts.administration.follow_host(name, before, after)
        parts.advance_reservations.follow_host(config, name)
        parts.scheduler.set_host(config, name, parts.advance_reservations.by_id)
        parts.admission.follow_host(name)
        parts.growing.review(name)
        parts.owners.follow_host(name)
        if parts.feasibility and not all(host.template for host in (before, after) if host):
            parts.feasibility.forget()
        parts.lifecycles.propagate()
