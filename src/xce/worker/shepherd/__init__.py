"""The shepherd: the process that starts one job, enforces its limits and reports its result.

The launcher forks shepherds and reuses them. Each runs one job at a time. To follow a job's launch, read:

1. `main`: the loop that takes a `Start` message from the launcher, and sends back an `Ended` report.
2. `execution`: one attempt, in order: set up, pre-execution command, the job's command, post-execution command, job
   report. `sweep` and `remote_part` take its place for a sweep's chunk, and on a job's other hosts.
3. `command`: builds the job's argv, and spawns it as the job's user.
4. `monitor`: handles orders, enforces limits and escalates signals until the command ends.

`context` holds what lasts from job to job, and `connection` is the socket to the launcher. `process_tree` measures and
signals the job's processes. `relay` carries an interactive job's streams, and `tasks` serves blaunch and battach.
"""
