"""The elastic policy's state in the journal."""

from msgspec import msgpack

from xce.core import Controller
from xce.journal import Journal
from xce.protocol.elastic import ElasticState

FACT = "elastic"


def stored_state(journal: Journal) -> ElasticState:
    stored = journal.facts(FACT).get(FACT)
    return msgpack.decode(stored, type=ElasticState) if stored else ElasticState()


def changed_facts(controller: Controller) -> dict[str, bytes]:
    """The policy's state for this commit, if it has changed. It is committed with the members that it has changed."""
    state = controller.elastic.take_changes()
    return {} if state is None else {FACT: msgpack.encode(state)}
