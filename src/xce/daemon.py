"""`python -m xce.daemon HOME [OPTIONS]`, as `xce.client.start` runs it."""

import gc
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    if os.fork():  # the command that started the daemon need not reap it
        os._exit(0)
    os.chdir("/")
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core, and none would be used

    gc.disable()  # imports make many objects and little garbage
    from xce.standalone.main import run

    gc.enable()

    # No teardown: freeing a million jobs takes seconds, and closing a damaged journal would write to it.
    os._exit(run(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None))


if __name__ == "__main__":
    main()
