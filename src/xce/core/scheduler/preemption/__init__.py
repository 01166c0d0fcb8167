"""Preemption: suspends or requeues running jobs to make room for a job of a higher queue.

`victims` keeps the running jobs in order of cost, `planner` chooses among them, and `Session._preempt` carries out the
plan. `resume` lets suspended jobs run again.
"""
