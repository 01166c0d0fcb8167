"""Host state outside the scheduler: quarantine, owner policies and host matching."""
