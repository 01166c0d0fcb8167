"""The launcher: the per-host process that outlives the daemon, and gives each job to a shepherd.

The daemon starts it through `xce.worker.client`. It exits when no daemon is connected and no job runs. If it dies, its
shepherds keep running, and the next launcher adopts them.

- `server`: the main loop. It takes `Start` messages and orders from the daemon, and sends reports back.
- `pool`: forks, reuses and adopts shepherds. A job's launch continues in `xce.worker.shepherd`.
- `log`: records running jobs and unacknowledged results, so that a restart neither loses nor repeats a job.
- `result_batch`: lets the results of very short jobs wait for each other.
- `headroom`: delays jobs while descriptors or processes are short.
- `cleanup`: kills and removes what a dead shepherd left.
- `poller`: the event loop.
"""


def main(home: str) -> None:
    """The entry point. Daemons of earlier releases import it from here too."""
    from xce.worker.launcher import server

    server.main(home)
