#!/bin/bash
# Starts when every element of count_primes.sh has succeeded.
#BSUB -J total
#BSUB -w "done(primes)"
set -euo pipefail

cat primes.* | awk '{ sum += $1 } END { print "There are", sum, "primes up to two million" }'
