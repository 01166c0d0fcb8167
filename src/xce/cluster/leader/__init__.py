"""The leader of a shared cluster, and failover between controllers. Start reading at `failover`.

When the leader fails:

1. Its leader lease runs out, or its node's agent releases it (`agent.controller_monitor`). A standby that has replayed
   the whole stream acquires it (`failover._stand_by`).
2. The standby appends a takeover record. Every append names the stream's last sequence number, so the old leader can
   commit nothing more. The new leader loads the jobs from its copy of the journal (`failover._take_over`).
3. It announces its epoch, and every node reconnects (`heartbeats.HeartbeatTracker`). Jobs have kept running meanwhile.
4. Each host lists the jobs that its launcher holds. The leader reconciles them with the journal, repeats lost orders,
   and receives the results that were never acknowledged (`hosts.HostManager._reconcile`).
5. A host that stays away kills its rerunnable jobs when its host lease ends, and only then does the leader requeue
   them. Other jobs stay with their host (`hosts.HostManager._handle_unreachable`).

`service` wires one term together. `commit_log` and `hosts` are the two ports of `xce.server.engine`.
"""
