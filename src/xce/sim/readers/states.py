"""Maps the state column of sacct or CSV to how a job ended."""

import re

from xce.model.job import State, Term
from xce.resreq.errors import quote

_MAX_UNKNOWN_LISTED = 5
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
    """Translates one log's job states, and collects the unknown ones for a note."""

    def __init__(self) -> None:
        self._unknown: dict[str, None] = {}

    def ending(self, state: str, exit_code: int) -> str:
        """The `ending` of an `Arrival`. `state` is in lower case."""
        ending = _ENDINGS.get(state) or _ENDINGS.get(_SUFFIX.sub("", state).replace(" ", "_"))
        if ending is None and state and len(self._unknown) < _MAX_UNKNOWN_LISTED:
            self._unknown[state] = None
        if ending is None or ending is State.DONE or (ending is State.EXIT and exit_code):
            return ""
        return ending.value

    def notes(self) -> list[str]:
        listed = ", ".join(map(quote, self._unknown))
        return [f"Jobs in unknown states ({listed}) are classified by their exit codes"] if listed else []
