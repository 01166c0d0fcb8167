"""An allocator for programs that run as slowly as their busiest host: every host gets the same number of tasks.

Install it with `pip install ./examples/even_allocator`, and choose it in xce.toml:

    [cluster]
    allocators = ["even", "serial", "parallel"]
"""

from collections.abc import Iterator

from xce.plugins import Ask, Offer, Plan


class Even:
    def accepts(self, ask: Ask) -> bool:
        """A job that says how it is to be laid out is left to the next allocator."""
        return ask.max_tasks > 1 and ask.sections.span is None

    def plans(self, offer: Offer) -> Iterator[Plan]:
        """The most tasks first, and for each number of tasks the fewest hosts."""
        capacities = offer.capacities()
        for tasks in range(min(offer.max_tasks, sum(capacities)), offer.min_tasks - 1, -1):
            for hosts, smallest in enumerate(capacities[:tasks], 1):
                each, left_over = divmod(tasks, hosts)
                if not left_over and each <= smallest:
                    yield [each] * hosts
