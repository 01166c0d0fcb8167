"""Imports lsb.applications, and DEFAULT_APPLICATION of lsb.params."""

from functools import partial

from xce.config import values as v
from xce.import_lsf.job_settings import copy, job_control, read_job_settings, run_time
from xce.import_lsf.settings import Record
from xce.import_lsf.site import Site
from xce.import_lsf.values import YES, new_name, whole

FILE = "lsb.applications"


def read_applications(site: Site, records: list[Record], params: Record) -> None:
    for record in records:
        if name := new_name(record, "NAME", site.applications):
            profile = site.applications.setdefault(name, {})
            read_job_settings(site, record, profile, lone_limit="default")
            for key in ("suspend_control", "resume_control", "terminate_control"):
                copy(record.take(key.upper()), profile, key, job_control)
            if setting := record.take("RUNTIME", "ESTIMATED_RUNTIME"):
                with setting.reading() as text:
                    v.whole_seconds(estimate := run_time(setting, text))
                    profile["run_estimate"] = estimate
            copy(record.take("MAX_JOB_REQUEUE"), profile, "max_requeues", whole)
            record.accept("ABS_RUNLIMIT", *YES)
    copy(params.take("DEFAULT_APPLICATION"), site.cluster, "default_application", partial(_declared, site))


def _declared(site: Site, name: str) -> str:
    if name not in site.applications:
        raise ValueError(f"{FILE} has no such profile")
    return name
