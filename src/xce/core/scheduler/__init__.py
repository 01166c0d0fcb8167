"""One scheduling session: pick, plan, rank, limit, reserve, trace. No I/O and no clock."""
