"""Host state outside the scheduler: badmin, quarantine, owner policies and host matching."""
