"""Options of LSF 10.1's commands that XCE may lack. They are refused as unsupported, not as typing mistakes.

An option that a command's own table has is supported, whether it is listed here or not. bsub's table is complete.
"""

_JOB_FILTERS = "-app -Jd -Lp -sla"

_OPTIONS = {
    "bacct": f"{_JOB_FILTERS} -aff -cname -E -f -gpu -hostfile -M -N -rcacct -rcalloc -U -x",
    "bhist": f"{_JOB_FILTERS} -aff -cname -data -env -f -gpu -hostfile -N -script -t -T",
    "bhosts": "-a -aff -alloc -attr -cname -e -loc -rc -rconly -sl -x",
    "bjobs": f"{_JOB_FILTERS} -aff -aps -cname -data -env -fwd -gpu -hostfile -N -pe -pei -pi -plan -prio -psum "
    "-rusage -script -ss -U -x",
    "bkill": _JOB_FILTERS,
    "blimits": "-app -C -fwd -gl -json -Lp -o",
    "bmgroup": "-cname -cu -l",
    "bmod": "-aps -apsn -env -Zs -Zsn",
    "bqueues": "-alloc -cname",
    "brequeue": "-p",
    "bresume": f"{_JOB_FILTERS} -C",
    "bstop": f"{_JOB_FILTERS} -a -C -d",
    "bugroup": "-cname",
    "busers": "-alloc -json -o",
    "lsadmin": "-C -v",
    "lsclusters": "-l",
    "lshosts": "-a -cname -loc -s -sl -T",
    "lsinfo": "-l -M",
    "lsload": "-a -cname -E -gpu -gpuload -loc -N -s",
}


def lsf_options(command: str) -> list[str]:
    return _OPTIONS.get(command, "").split()
