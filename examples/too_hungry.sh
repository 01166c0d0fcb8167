#!/bin/bash
# Takes more memory than its limit, and is ended for it.
#BSUB -J hungry
#BSUB -M 50M

python3 -c 'import time; hoard = b"x" * 300_000_000; time.sleep(60)'
