"""How a job ended, from the state column of sacct or CSV."""

import re

from xce.model.job import State, Term
from xce.resreq.errors import quote

_NAMED = 5
_WORDS: dict[State | Term, str] = {
    State.DONE: "completed cd complete done finished success succeeded ok resizing",
    State.EXIT: "failed f fail failure exit exited error boot_fail bf launch_failed special_exit se revoked rv",
    Term.OWNER: "cancelled ca canceled killed aborted",
    Term.RUNLIMIT: "timeout to timed_out",
    Term.MEMLIMIT: "out_of_memory oom out_of_me",  # sacct cuts a state to nine letters and a +
    Term.DEADLINE: "deadline dl",
    Term.LOST: "node_fail nf",
    Term.PREEMPT: "preempted pr",
    Term.REQUEUE: "requeued rq",
}
_ENDINGS = {word: ending for ending, words in _WORDS.items() for word in words.split()}
_ENDINGS |= {term.lower(): term for term in Term}
_SUFFIX = re.compile(r"(?: by\b.*)?\+?$")


class States:
    """Reads one log's states, and remembers those that it does not know."""

    def __init__(self) -> None:
        self._unknown: dict[str, None] = {}

    def ending(self, state: str, exit_code: int) -> str:
        """The `ending` of an `Arrival`. `state` is in lower case."""
        ending = _ENDINGS.get(state) or _ENDINGS.get(_SUFFIX.sub("", state).replace(" ", "_"))
        if ending is None and state and len(self._unknown) < _NAMED:
            self._unknown[state] = None
        if ending is None or ending is State.DONE or (ending is State.EXIT and exit_code):
            return ""
        return ending.value

    def notes(self) -> list[str]:
        listed = ", ".join(map(quote, self._unknown))
        return [f"Jobs in states that XCE does not know ({listed}) end as their exit codes say"] if listed else []
