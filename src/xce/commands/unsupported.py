"""Lists LSF 10.1's options, subcommands and -o fields, so that an error can say "unsupported" instead of "unknown".

What a command's own table has is supported, whether it is listed here or not. bsub's table is complete.
"""

_JOB_FILTERS = "-Jd -Lp -sla"

_OPTIONS = {
    "bacct": f"{_JOB_FILTERS} -aff -cname -E -f -gpu -hostfile -M -N -rcacct -rcalloc -U -x",
    "badmin": "-c -d -i -l -o -p -s -t",
    "bapp": "-alloc",
    "bgadd": "-sla",
    "bgdel": "-sla",
    "bhist": f"{_JOB_FILTERS} -aff -cname -data -env -f -gpu -hostfile -N -script -t -T",
    "bhosts": "-a -aff -alloc -attr -cname -e -loc -rc -rconly -sl -x",
    "bjobs": f"{_JOB_FILTERS} -aff -aps -cname -data -env -fwd -gpu -hostfile -N -pe -pei -pi -plan -prio -psum "
    "-rusage -script -ss -x",
    "bkill": _JOB_FILTERS,
    "blimits": "-C -fwd -gl -json -Lp -o",
    "blstat": "-a -c -D -f -G -g -Lp -o -P -S -s -slots",
    "bmgroup": "-cname -cu -l",
    "bmod": "-aps -apsn -env -Zs -Zsn",
    "bqueues": "-alloc -cname",
    "brequeue": "-p",
    "bresume": f"{_JOB_FILTERS} -C",
    "brsvadd": "-E -Ep -Ept -Et -nosusp -p -q",
    "brsvmod": "-E -En -Ep -Epn -Ept -Eptn -Et -Etn -nosusp -nosuspn -q -qn",
    "brsvs": "-c -p",
    "bstop": f"{_JOB_FILTERS} -a -C -d",
    "bugroup": "-cname",
    "busers": "-alloc -json -o",
    "lsadmin": "-c -C -l -o -v",
    "lsclusters": "-l",
    "lshosts": "-a -cname -loc -sl -T",
    "lsinfo": "-l -M",
    "lsload": "-a -cname -E -gpu -gpuload -loc -N",
}

_SUBCOMMANDS = {
    "badmin": "diagnose gpdckconfig gpddebug gpdrestart gpdtime help hghostadd hghostdel hpower hrestart "
    "hshutdown hstartup lsfproxyd mbddebug mbdtime perflog quit sbddebug sbdtime schddebug schdtime "
    "security",
    "lsadmin": "help limdebug limlock limrestart limshutdown limstartup limtime limunlock quit resdebug reslogoff "
    "reslogon resrestart resshutdown resstartup restime",
}

_FIELDS = {
    "bhosts": "attr mig_alloc",
    "bjobs": "action_warning_time aps average_cpu_efficiency block charged_saap cpu_efficiency cpu_peak "
    "cpu_peak_efficiency cpu_peak_reached_duration ctxuser dstjobid effective_eplimit effective_plimit energy "
    "ependtime eplimit eplimit_remain estimated_sim_start_time except_stat exception_status forward_time gpfsio "
    "gpu_mode host_file hrusage immediate_orphan_term ipendtime j_exclusive k8s kill_issue_host licproject "
    "longjobid mem_efficiency network_req pendstate plan_start_time plimit plimit_remain resize_cmd "
    "resize_notification_command resume_issue_host resume_reason ru_stime ru_utime source_cluster srcjobid "
    "suspend_issue_host warn_act warn_time warning_action",
    "bqueues": "datalimit def_datalimit def_processlimit def_threadlimit default_datalimit default_processlimit "
    "default_threadlimit filelimit max_datalimit max_filelimit max_processlimit max_swaplimit max_threadlimit "
    "processlimit swaplimit threadlimit",
}


def lsf_options(command: str) -> list[str]:
    return _OPTIONS.get(command, "").split()


def lsf_subcommands(command: str) -> list[str]:
    return _SUBCOMMANDS.get(command, "").split()


def lsf_fields(command: str) -> list[str]:
    return _FIELDS.get(command, "").split()
