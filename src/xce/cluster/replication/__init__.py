"""Journal replication and leader election, over NATS JetStream.

- `leader_lease`: decides which controller leads, and when a standby takes over.
- `replica`: each controller's SQLite copy. The leader appends its commits to the stream, and standbys apply them.
- `streams`: fenced appends, which make a deposed leader's writes fail.
- `hedged_log`: a stream reached through every server at once, for the lease.
- `chain`: the records' format and hash chain.
- `snapshots`: whole copies, for new replicas and for trimming the stream.
- `bootstrap`: creates the streams for a new or restored cluster.
"""
