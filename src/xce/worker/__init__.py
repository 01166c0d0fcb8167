"""Runs jobs on one host. It corresponds to LSF's sbatchd and res, or to Slurm's slurmd and slurmstepd.

Three kinds of process take part:

    daemon or node agent       can restart at any time
      |  `client`, over a Unix socket (`xce.protocol.launcher`)
    launcher                   one per host; outlives the daemon, and holds results until they are acknowledged
      |  fork, and a socket pair
    shepherd                   one per running job; outlives the launcher, and is reused
      |  spawn
    the job's processes

A job's launch:

1. The controller makes a `Launch` order (`xce.model.orders`), which is sent once the job's start is in the journal.
2. `host_agent` receives it, and `client` sends it to the launcher as a `Start` message.
3. `launcher.server` logs it, and passes it to an idle or new shepherd from `launcher.pool`.
4. `shepherd.execution` prepares the job with `job_setup`, spawns it as its user, and monitors it.
5. The `Ended` report returns the same way. The launcher resends it until the daemon has committed and acknowledged it.

`os` wraps Linux's interfaces, and `probes` measures the host. `spool` names the files, and `spool_retention` deletes
old output. `host_lease` stops rerunnable jobs when the host is cut off from its cluster.
"""
