"""Backfill: reservations for blocked jobs, which later jobs must not delay.

`policy` decides which jobs get one. `host_reservations` reserves hosts, and `resource_reservations` licences and room
under limits. `Session._place` then starts a later job only on what they leave: see `BackfillReservations.view`.
"""
