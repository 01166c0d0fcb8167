"""Fair share: decayed past usage, and the picker that serves first whoever has used least for each share."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace
from itertools import count

from msgspec import Struct

from xce.config.schema import Config, ShareLevel
from xce.core.scheduler.queue.pickers import FirstCome, JobOrder, JobSequence, KeyedOrder
from xce.core.scheduler.queue.predicted import Predicted
from xce.core.scheduler.queue.request_classes import PlaceholderClass, RequestClass
from xce.core.scheduler.queue.share_tree import Consumer, Node, Path, ShareTree
from xce.model.changes import PastUse
from xce.model.spec import Request

# A running slot counts as this many slot-seconds at once, so that equals take turns within one session.
RUNNING_SLOT_CHARGE = 600.0
_REMEMBERED_CONSUMERS = 2**17

Totals = defaultdict[Node, float]


@dataclass(slots=True, eq=False)
class Account:
    """The usage of one user in one project and group, over all queues."""

    path: Consumer
    time: float
    used: float = 0.0  # decayed slot-seconds, as of `time`
    running: int = 0


class Share(Struct, frozen=True):
    """One node of the share tree, for reports. Fractions are among its siblings."""

    path: tuple[str, ...]  # names, from the top level down
    shares: float
    entitled: float
    got: float
    used: float  # decayed slot-seconds
    running: int
    pending: int
    standing: float  # use for each share; the lowest among siblings goes first
    level: ShareLevel
    is_leaf: bool


class FairShare:
    """The `fairshare` picker, with the usage accounts. It orders jobs level by level down the share tree."""

    def __init__(self, config: Config, past: Iterable[PastUse] = ()) -> None:
        accounts = (Account((use.project, use.group, use.user), use.time, use.amount) for use in past)
        self._accounts = {account.path: account for account in accounts}
        self._changed: dict[Account, None] = {}
        self.counts_past_use = True  # false in a replay under other pickers
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Switch to a new configuration. No account may have running slots at this time."""
        self._config, self._rate = config, math.log(2) / config.half_life
        self._is_predicted = config.fairshare_order == "predicted"
        self.in_turn: KeyedOrder = Predicted(config) if self._is_predicted else FirstCome()  # orders one leaf's jobs
        self._first_group = {user: name for name, group in reversed(config.groups.items()) for user in group.members}
        self._consumers: dict[Consumer, Consumer] = {}
        self._paths: dict[tuple[str, str, str, str], Path] = {}
        self._cluster_tree = ShareTree(config, config.shares)
        trees = {(): self._cluster_tree, tuple(config.shares.items()): self._cluster_tree}
        self._trees = {  # queues with equal assignments have one tree
            name: trees.setdefault(tuple(queue.shares.items()), ShareTree(config, queue.shares))
            for name, queue in config.queues.items()
        }
        self._accounts_by_names: dict[Consumer, Account] = {}  # by the names in a request
        self._accounts_below: dict[ShareTree, tuple[defaultdict[Node, list[Account]], int]] = {}
        self._sort_accounts()

    def _sort_accounts(self) -> None:
        """Add up the use under names that no longer count. The stored accounts stay, as the names may come back."""
        self._current: list[Account] = []
        merged: dict[Consumer, Account] = {}
        for (project, group, user), account in self._accounts.items():
            consumer = self.consumer(Request(user, project=project, group=group))
            if consumer == account.path:
                self._current.append(account)
                continue
            total = merged.setdefault(consumer, Account(consumer, account.time))
            time = max(total.time, account.time)
            total.used, total.time = self._used(total, time) + self._used(account, time), time
        self._current += merged.values()

    def consumer(self, request: Request) -> Consumer:
        """The project, group and user that a job is charged to. Names that the site has not declared are ignored."""
        named = (request.project, request.group, request.user)
        consumer = self._consumers.get(named)
        if consumer is None:
            if len(self._consumers) >= _REMEMBERED_CONSUMERS:
                self._consumers.clear()
            group = self._config.named_group(request) or self._first_group.get(request.user, "")
            consumer = self._consumers[named] = (self._config.charged_project(request), group, request.user)
        return consumer

    def path(self, request: Request) -> Path:
        """A job's nodes in its queue's tree."""
        key = (request.queue, request.project, request.group, request.user)
        path = self._paths.get(key)
        if path is None:
            if len(self._paths) >= _REMEMBERED_CONSUMERS:
                self._paths.clear()
            path = self._paths[key] = self._tree_of(request.queue).path(self.consumer(request))
        return path

    def _tree_of(self, queue: str | None) -> ShareTree:
        return self._trees.get(queue or "", self._cluster_tree)

    def account(self, request: Request) -> Account:
        """The account that a job is charged to."""
        named = (request.project, request.group, request.user)
        account = self._accounts_by_names.get(named)
        if account is None:
            consumer = self.consumer(request)
            account = self._accounts.get(consumer)
            if account is None:
                account = self._accounts[consumer] = Account(consumer, 0.0)
                self._current.append(account)
            if len(self._accounts_by_names) >= _REMEMBERED_CONSUMERS:
                self._accounts_by_names.clear()
            self._accounts_by_names[named] = account
        return account

    def run(self, account: Account, slots: int, now: float | None) -> None:
        """Add running slots to an account, or remove them if negative. `now` is None for jobs restored at a restart."""
        if self.counts_past_use and now is not None:
            if now != account.time:
                account.used, account.time = self._used(account, now), now
            self._changed[account] = None
        account.running += slots

    def release_all(self, now: float) -> None:
        """Remove the running slots of every account, as `configure` requires."""
        for account in self._accounts.values():
            if account.running:
                self.run(account, -account.running, now)

    def drain(self) -> list[PastUse]:
        """The accounts that have changed since the last call, for the journal."""
        changed, self._changed = self._changed, {}
        return [PastUse(*account.path, account.used, account.time) for account in changed]

    def everything(self) -> list[PastUse]:
        return [PastUse(*path, account.used, account.time) for path, account in self._accounts.items()]

    def _used(self, account: Account, now: float) -> float:
        if now <= account.time:
            return account.used
        lost = -math.expm1(self._rate * (account.time - now))
        return account.used * (1 - lost) + account.running * lost / self._rate

    def _totals(self, tree: ShareTree, now: float, nodes: Iterable[Node] | None = None) -> Totals:
        """The usage below each of these nodes, or below every node, with the charge for running slots."""
        below, known = self._accounts_below.get(tree) or (defaultdict(list), 0)
        for account in self._current[known:]:
            for node in tree.path(account.path):
                below[node].append(account)
        self._accounts_below[tree] = below, len(self._current)
        totals: Totals = defaultdict(float)
        for node in below if nodes is None else nodes:
            total = 0.0
            for account in below.get(node, ()):
                total += self._used(account, now) + account.running * RUNNING_SLOT_CHARGE
            totals[node] = total
        return totals

    def order(self, classes: list[RequestClass], now: float) -> JobSequence:
        if self._is_predicted:
            classes = sorted(classes, key=lambda each: self.in_turn.key(each, 0, now))
        return self.turns(classes, self.in_turn, now)

    def turns(self, classes: list[RequestClass], in_turn: JobOrder, now: float) -> JobSequence:
        """The jobs in fair share order, of classes that are sorted as `in_turn` would. That order also breaks ties.

        If the queues have different trees, the tree with the first job goes first.
        """
        by_leaf: dict[Path, list[RequestClass]] = {}
        for request_class in classes:
            by_leaf.setdefault(self.path(request_class.request), []).append(request_class)

        def jobs_of(leaf: Path) -> JobSequence:
            return in_turn.order(by_leaf[leaf], now)

        for leaves in _by_node(by_leaf, 0).values():
            tree = self._tree_of(by_leaf[leaves[0]][0].request.queue)
            if len(leaves) == 1:
                yield from jobs_of(leaves[0])
                continue
            # The nodes that all these leaves share compete with none, so their usage is not needed.
            depth = next(depth for depth in count(1) if any(leaf[depth] is not leaves[0][depth] for leaf in leaves))
            totals = self._totals(tree, now, {node for leaf in leaves for node in leaf[depth:]})
            yield from self._order_below(depth, leaves, jobs_of, totals)

    def describe(self, request_class: RequestClass, index: int, now: float) -> str:
        totals = self._totals(self._tree_of(request_class.request.queue), now)
        levels = [
            f"{node.level} {node.name} "
            + (f"{_use_per_share(node, totals) / 3600:.2f}" if node.shares else "has no shares")
            for node in self.path(request_class.request)
            if node.name
        ]
        text = "slot-hours used for each share, least first: " + (", ".join(levels) or "no group")
        return f"{text}; then {self.in_turn.describe(request_class, index, now)}" if self._is_predicted else text

    def _order_below(
        self, depth: int, leaves: list[Path], jobs_of: Callable[[Path], JobSequence], totals: Totals
    ) -> JobSequence:
        """The jobs below one node, which is at `depth` - 1 in the paths of these leaves."""
        if len(leaves) == 1:
            return jobs_of(leaves[0])
        return self._order_children(depth, leaves, jobs_of, totals)

    def _order_children(
        self, depth: int, leaves: list[Path], jobs_of: Callable[[Path], JobSequence], totals: Totals
    ) -> JobSequence:
        """Each job comes from the child that has, by then, the least use for each share."""
        children = [
            (_use_per_share(child, totals), arrival, child, self._order_below(depth + 1, its_leaves, jobs_of, totals))
            for arrival, (child, its_leaves) in enumerate(_by_node(leaves, depth).items())
        ]
        heapify(children)
        replies: list[int | None] = [None] * len(children)  # to each child's last job, sent on at its next turn
        while children:
            use, arrival, child, jobs = children[0]
            if (current := _use_per_share(child, totals)) != use:
                heapreplace(children, (current, arrival, child, jobs))
                continue
            try:
                job = jobs.send(replies[arrival])
            except StopIteration:
                heappop(children)
                continue
            running = self.running(job[0])
            replies[arrival] = yield job
            totals[child] += (self.running(job[0]) - running) * RUNNING_SLOT_CHARGE

    def running(self, request_class: RequestClass) -> int:
        """The slots in use by the account that the class's jobs are charged to."""
        if isinstance(request_class, PlaceholderClass):
            return request_class.running
        request = request_class.request
        named = (request.project, request.group, request.user)
        account = self._accounts_by_names.get(named) or self._accounts.get(self.consumer(request))
        return account.running if account else 0

    def tree(self, classes: Iterable[RequestClass], now: float, queue: str | None = None) -> list[Share]:
        """A queue's tree, or the cluster's. Parents come before children, and siblings as they would be served."""
        tree = self._tree_of(queue)
        totals = self._totals(tree, now)
        waiting: defaultdict[Consumer, int] = defaultdict(int)
        for request_class in classes:
            if self._tree_of(request_class.request.queue) is tree:
                waiting[self.consumer(request_class.request)] += sum([entry.count for entry in request_class.entries])
        figures: dict[Node, list[float]] = {}  # used, running, pending
        rows = [(a.path, (self._used(a, now), a.running, 0)) for a in self._current]
        for consumer, values in (*rows, *((consumer, (0, 0, jobs)) for consumer, jobs in waiting.items())):
            for node in tree.path(consumer):
                figures[node] = [sum(pair) for pair in zip(figures.get(node, (0, 0, 0)), values, strict=True)]

        def below(parent: Node, names: tuple[str, ...]) -> Iterator[Share]:
            family = [node for node in parent.children.values() if node in figures]
            shares, used = sum(node.shares for node in family) or 1, sum(figures[node][0] for node in family) or 1
            for node in sorted(family, key=lambda node: (_use_per_share(node, totals), node.name)):
                path, (use, running, pending) = (*names, node.name), figures[node]
                fractions, standing = (node.shares / shares, use / used), _use_per_share(node, totals)
                counts = (int(running), int(pending))
                yield Share(path, node.shares, *fractions, use, *counts, standing, node.level, not node.children)
                yield from below(node, path)

        return list(below(tree.root, ()))


def _use_per_share(node: Node, totals: Totals) -> float:
    return totals[node] / node.shares if node.shares else math.inf


def _by_node(leaves: Iterable[Path], depth: int) -> dict[Node, list[Path]]:
    nodes: dict[Node, list[Path]] = {}
    for path in leaves:
        nodes.setdefault(path[depth], []).append(path)
    return nodes
