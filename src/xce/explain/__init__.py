"""`xce why`, `xce trace` and `xce shares`: pending reasons, advice and start estimates, from a copy of the state."""
