"""Generates lsf.conf and lsb.params from XCE's configuration, for clients that read those files."""

from math import ceil

from xce.commands.selectors import clean_period
from xce.config.schema import Config
from xce.model.spec import MAX_PRIORITY

_NEVER = 2**31 - 1  # LSF's value for no limit
_PREFACE = "# Written by XCE from its own configuration, for programs that expect LSF. Edits have no effect.\n"


def lsf_conf(config: Config, conf_dir: str) -> dict[str, str]:
    """Return the settings of lsf.conf. None may be empty, because Snakemake stops at an empty value."""
    hooks = {"LSF_SERVERDIR": config.server_dir, "LSB_ESUB_METHOD": " ".join(config.esub_method)}
    return {
        "LSF_CONFDIR": conf_dir or ".",
        "LSF_ENVDIR": conf_dir or ".",
        "LSB_CONFDIR": f"{conf_dir or '.'}/lsbatch",
        "LSB_SHAREDIR": f"{conf_dir or '.'}/work",
        "LSF_UNIT_FOR_LIMITS": config.unit_for_limits,
        "LSB_JOB_MEMLIMIT": "Y",
        "LSB_BSUB_PARSE_SCRIPT": "Y",
        "LSB_SHORT_HOSTLIST": "1",
        "LSB_STDOUT_DIRECT": "Y",
        "RESOURCE_RESERVE_PER_TASK": _per_task(config),  # LSF keeps it in lsb.params, but Nextflow looks here
        **{key: f'"{value}"' if " " in value else value for key, value in hooks.items() if value},
    }


def lsb_params(config: Config) -> dict[str, str]:
    return {
        "DEFAULT_QUEUE": config.default_queue,
        "DEFAULT_PROJECT": "default",
        "CLEAN_PERIOD": str(ceil(min(filter(None, (clean_period(config), config.keep_history, _NEVER))))),
        "JOB_TERMINATE_INTERVAL": f"{config.kill_grace:g}",
        "MAX_JOB_ARRAY_SIZE": str(config.max_array_size),
        "MAX_PEND_JOBS": str(_NEVER if config.max_pending_jobs is None else config.max_pending_jobs),
        "MAX_USER_PRIORITY": str(MAX_PRIORITY),
        "RESOURCE_RESERVE_PER_TASK": _per_task(config),
        **({"DEFAULT_JOBGROUP": config.default_job_group} if config.default_job_group else {}),
    }


def _per_task(config: Config) -> str:
    return "Y" if config.default_scope("mem") == "task" else "N"


def conf_files(config: Config, conf_dir: str) -> dict[str, str]:
    """The text of each file that belongs in `conf_dir`, by relative path."""
    conf = "".join(f"{key}={value}\n" for key, value in lsf_conf(config, conf_dir).items())
    params = "".join(f"{key} = {value}\n" for key, value in lsb_params(config).items())
    return {
        "lsf.conf": _PREFACE + conf,
        f"lsbatch/{config.name}/configdir/lsb.params": f"{_PREFACE}Begin Parameters\n{params}End Parameters\n",
        # Clients search it for jobs that bjobs no longer lists. XCE keeps those in its journal.
        f"work/{config.name}/logdir/lsb.events": "",
    }


def conf_environment(conf_dir: str) -> dict[str, str]:
    """The variables by which clients find those files."""
    return {"LSF_ENVDIR": conf_dir, "LSF_CONFDIR": conf_dir}
