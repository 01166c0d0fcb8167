"""The cluster's state machine: jobs, hosts, dependencies and the scheduler. It does no I/O and reads no clock.

Events go in through `Controller`. Questions go through `Queries` and, for the reasons behind the scheduler's
decisions, `xce.core.scheduler.inspect`. import-linter keeps other packages from importing anything else.
"""

from xce.core.controller import Controller, WhatIf
from xce.core.elastic.demand import Demand, try_new_hosts
from xce.core.elastic.policy import ClusterMember
from xce.core.queries import Queries
from xce.core.scheduler.plugins import Factories

__all__ = ["ClusterMember", "Controller", "Demand", "Factories", "Queries", "WhatIf", "try_new_hosts"]
