#!/bin/bash
# An array: each of its eight elements counts the primes in one block of numbers, four at a time.
#BSUB -J "primes[1-8]%4"
#BSUB -R "rusage[mem=100M]"
#BSUB -W 5
set -euo pipefail

block=250000
first=$(( (LSB_JOBINDEX - 1) * block + 1 ))
seq "$first" $(( first + block - 1 )) | factor | awk 'NF == 2' | wc -l > "primes.$LSB_JOBINDEX"
