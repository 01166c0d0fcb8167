"""Advance reservations in the scheduler.

`calendar` says how many slots of each host a job may use for as long as it would run. Placement, backfill, preemption
and resumption all narrow their ledgers to that. `reasons` names the reservation that keeps a job pending.
"""
