"""Job records and their life cycle: admission, eligibility, dependencies, user actions and retries."""
