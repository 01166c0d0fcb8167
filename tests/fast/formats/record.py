"""Records a release's formats: `python -m tests.fast.formats.record > tests/fast/formats/COMMIT.txt`, at that commit.

Each line is a type's name, a tab, and one encoded value in base64. Together the values have every field, tag and
enumeration value.
"""

import base64
from collections import Counter

from msgspec import inspect, msgpack

from tests.fast.formats.types import TYPES, reencoded

MAX_DEPTH = 12
ATTEMPTS = 200  # for each type; a value that takes no new alternative is dropped
CHECKED = {"host_lease": 30.5}  # fields whose structure refuses the usual sample
SCALARS = {inspect.IntType: 3, inspect.FloatType: 2.5, inspect.StrType: "text", inspect.BytesType: b"bytes"}


class Samples:
    """Makes plain data for a type. Each choice goes to the alternative that has been taken least."""

    def __init__(self):
        self.taken = Counter()

    def choose(self, place, alternatives):
        index = min(range(len(alternatives)), key=lambda index: self.taken[place, index])
        self.taken[place, index] += 1
        return alternatives[index]

    def make(self, kind, place, depth=0):
        def inner(kind, place=place):
            return self.make(kind, place, depth + 1)

        match kind:
            case inspect.UnionType():
                members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
                return inner(members[0] if depth > MAX_DEPTH else self.choose((place, "union"), members))
            case inspect.StructType() | inspect.NamedTupleType():
                values = {field.encode_name: inner(field.type, (kind.cls, field.name)) for field in kind.fields}
                values |= {name: CHECKED[name] for name in CHECKED.keys() & values.keys()}
                if isinstance(kind, inspect.NamedTupleType) or kind.array_like:
                    return list(values.values())
                return values | ({kind.tag_field: kind.tag} if kind.tag else {})
            case inspect.EnumType():
                return self.choose(kind.cls, [member.value for member in kind.cls])
            case inspect.LiteralType():
                return self.choose(kind.values, kind.values)
            case inspect.BoolType():
                return self.choose((place, "bool"), [True, False])
            case inspect.TupleType():
                return [inner(item) for item in kind.item_types]
            case inspect.CollectionType():
                return [inner(kind.item_type)]
            case inspect.DictType():
                return {inner(kind.key_type): inner(kind.value_type)}
            case inspect.CustomType() | inspect.RawType():
                return b"/path"
        return SCALARS[type(kind)]


def record():
    samples = Samples()
    for name, kind in TYPES.items():
        for attempt in range(ATTEMPTS):
            covered = len(samples.taken)
            data = reencoded(msgpack.encode(samples.make(inspect.type_info(kind), name)), kind)
            if attempt == 0 or len(samples.taken) > covered:
                yield f"{name}\t{base64.b64encode(data).decode()}"


if __name__ == "__main__":
    print(*dict.fromkeys(record()), sep="\n")
