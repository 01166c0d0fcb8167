"""The scheduler: decides which pending jobs start, and on which hosts. It does no I/O and reads no clock.

    scheduler.py   `Scheduler`, which the controller calls: queues jobs, and knows when a session is needed
    session.py     `Session`: one pass over the pending jobs. Start reading here
    state.py       `SchedulerState`: the objects that one version of the configuration gives
    queue/         pending jobs in request classes and priority tiers; the pickers, such as fair share
    request/       compiles a resource requirement into filters and amounts
    resources/     hosts, running jobs, limits, and the ledgers of what is free
    placement/     chooses hosts for one request on one ledger
    backfill/      reservations for blocked jobs
    advance_reservations/   what brsvadd's reservations leave to a job, by when it would run
    preemption/    chooses running jobs to suspend or requeue, and resumes them
    diagnostics/   pending reasons and the decision trace

A session (`Session.run`) takes the queues in order of priority. At each priority it resumes suspended jobs, and then
the picker orders the pending ones. Jobs with equal requests form a request class: once one of them is blocked, the rest
are skipped. Each job goes through `Session._place`:

    1. Shortcuts                   the result is known without a search                  -> blocked, or starts
    2. Place now                   it fits, and delays no reserved job                   -> starts (or backfills)
    3. Place around reservations   it fits on other hosts, which are not reserved        -> backfills
    4. Preempt                     it fits without some jobs of lower queues             -> starts, or waits for them
       Otherwise                                                                         -> blocked

Backfill. The first blocked jobs get a reservation: the scheduler frees the running jobs' resources on a copy of the
ledger, in order of their expected ends, until the job fits. A later job may start now if it ends before that moment,
or if it uses only what the reserved job leaves. A job that lacks a licence or room under a limit (both are called caps)
reserves that, and no hosts. Every session makes its reservations anew.

Preemption. A job whose queue has `preempts` takes the victims that lose the least work. A suspended victim frees its
slots at once. A requeued one frees everything, but only when it has ended, so the job claims that room until then.
"""
