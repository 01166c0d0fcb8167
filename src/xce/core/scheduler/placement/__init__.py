"""Placement: chooses the hosts for one job on one ledger.

`placer` is the entry point, with the caches and the fast path. `runner` tries the alternatives and terms, an allocator
proposes plans (the tasks for each host), and `assign` finds hosts for a plan among the `candidates`, in `scoring`
order.
"""
