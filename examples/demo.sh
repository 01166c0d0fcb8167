#!/bin/bash
# Runs the jobs of this folder on a throw-away cluster. XCE's commands must be on PATH; `make demo` sees to that.
set -euo pipefail

examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
export XCE_HOME=$scratch/cluster
unset XCE_SERVER
trap 'show xce down --kill; rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$examples"/*.sh .

show() {
    printf '\n$ %s\n' "$*"
    eval "$*"
}

show xce up --slots 4
show 'bsub < count_primes.sh'
show 'bsub < add_up.sh'
show 'bsub < too_hungry.sh'
show bjobs -p
show 'bwait -w "ended(total) && ended(hungry)"'
show bjobs -a
show bpeek 2
show bjobs -l 3
