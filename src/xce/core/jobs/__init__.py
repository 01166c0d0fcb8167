"""Job records and their life cycle: admission, eligibility, state transitions, users' actions and retries."""
