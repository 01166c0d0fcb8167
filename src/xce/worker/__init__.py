"""Processes on one host.

The daemon talks through `link` to the `launcher`, a process that outlives it. The launcher hands each job to a
`shepherd`, a reusable process that starts the job, adopts all that it forks, and enforces its limits.
"""
