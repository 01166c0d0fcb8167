"""Texts are drawn from the language's grammar, so these reach spellings that the printer never produces."""

from hypothesis import given, settings
from hypothesis import strategies as st

from xce.resreq import Kind, ResreqError, canonical, effective, parse
from xce.resreq.names import BUILT_IN

KNOWN = {**BUILT_IN, "bigmem": Kind.BOOLEAN, "rack": Kind.STRING, "lic": Kind.SHARED, "scratch": Kind.CONSUMABLE}


def words(text):
    return st.sampled_from(text.split())


def shaped(pattern, *parts):
    return st.builds(pattern.format, *parts)


def maybe(part):
    return st.just("") | part


def joined(separator, part, least=1, most=3, **options):
    return st.lists(part, min_size=least, max_size=most, **options).map(separator.join)


def some_of(separator, *parts):
    chosen = st.tuples(*map(maybe, parts)).flatmap(st.permutations)
    return chosen.map(lambda texts: separator.join(filter(None, texts)))


counts = st.integers(1, 64)
numbers = st.decimals(0, 10**5, places=4).map(str) | st.integers(0, 10**5).map(str)
sizes = shaped("{}{}", numbers, maybe(words("K MB g GiB")))
times = shaped("{}{}", st.integers(1, 500), maybe(words("s m h")))
levels = words("numa socket core thread mcm cpu")
texts = words("""any X86_64 2.4 7 mem 'a-1' "it's" 'a]b' 'K80-12G' '{x}' defined select""")

leaves = st.one_of(
    sizes,
    words("mem swap ut bigmem lic scratch ncpus defined(scratch)"),
    shaped("({}{}{})", words("type hname rack"), words("= == != < >="), texts),
)
expressions = st.recursive(
    leaves,
    lambda inner: st.one_of(
        shaped("{}{}", words("! -"), inner),
        shaped("({})", inner),
        shaped("{} {} {}", inner, words("|| && == != = < > <= >= + - * /"), inner),
    ),
    max_leaves=8,
)

scopes = maybe(words("/task /host /job"))
timing = maybe(shaped(":duration={}{}", times, maybe(words(":decay=0 :decay=1"))))
phased = shaped(
    "mem=({}){}:duration=({}){}",
    st.lists(st.integers(0, 9999), min_size=3, max_size=3).map(lambda a: " ".join(map(str, sorted(a)[::-1]))),
    scopes,
    joined(" ", times, 2, 3),
    maybe(shaped(":decay=({})", joined(" ", words("0 1")))),
)
gpu_settings = some_of(
    ":",
    words("gmodel=K80 gmodel=K80#12G gmodel=A-100"),
    shaped("gmem={}", sizes),
    words("mps=yes,nocvd mig=2/1 gtile=!"),
)
gpus = shaped("ngpus_physical={}{}:{}{}", counts, maybe(words("/task /host")), gpu_settings, timing)
options = some_of(
    ",",
    phased | shaped("mem={}{}{}", sizes, scopes, timing),
    shaped("lic={}{}:scratch={}{}", numbers, scopes, numbers, timing),
    gpus,
).filter(bool)

spans = st.one_of(
    shaped("{}={}", words("hosts ptile block stripe gtile"), counts),
    words("hosts=-1 stripe ptile='!'"),
    shaped("ptile={}{}:{}", maybe(words("'!', 4,")), words("HP 'a-1' 12 'a+b'"), counts),
)
units = some_of(":", words("type=rack"), words("pref=config pref=maxavail"), shaped("maxcus={}", counts))
affinities = some_of(
    ":",
    shaped(
        "{}({}{}{}){}",
        levels,
        counts,
        maybe(shaped(",same={}", levels)),
        maybe(shaped(",exclusive=({}{})", levels, maybe(words(",intask ,injob ,alljobs")))),
        maybe(shaped("*{}", counts)),
    ),
    shaped("cpubind={}", levels),
    words("membind=localonly membind=localprefer"),
    words("distribute=any distribute=balance distribute=pack distribute=pack(socket=1)"),
)
primaries = some_of(
    " ",
    shaped("select[{}]", expressions),
    shaped("order[{}]", joined(":", words("ut -slots mem !cpuf"))),
    shaped("rusage[{}]", joined("||", options, most=2)),
    shaped("span[{}]", spans),
    shaped("same[{}]", joined(":", words("type model rack"))),
    shaped("cu[{}]", units),
    shaped("affinity[{}]", affinities),
)
compounds = shaped(
    "{}{}{}",
    joined(" + ", shaped("{}*{{{}}}", counts, primaries), most=2),
    maybe(shaped("+{{{}}}", primaries)),
    maybe(st.just(" same[model]")),
)
branches = shaped("{{{}}}", primaries | compounds)
requirements = primaries | compounds | shaped("{} || {}{}", branches, branches, maybe(shaped("@{}", times)))
clusters = st.sampled_from([None, KNOWN])


@settings(max_examples=250)
@given(requirements, clusters)
def test_print_and_parse_round_trip(text, known):
    requirement = parse(text, known)
    assert parse(canonical(requirement), known) == requirement


@settings(max_examples=300)
@given(expressions, clusters)
def test_expressions_round_trip(text, known):
    assert parse(canonical(parse(text, known)), known) == parse(text, known)


@given(expressions)
def test_a_canonical_string_means_the_same_without_its_cluster(text):
    assert parse(canonical(parse(text, KNOWN)), None) == parse(canonical(parse(text, KNOWN)), KNOWN)


@settings(max_examples=80)
@given(requirements, st.none() | gpu_settings, primaries)
def test_a_merged_requirement_round_trips(job, gpu, queue):
    merged = effective([job], gpu, queue, KNOWN)
    assert parse(canonical(merged), KNOWN) == merged


@settings(max_examples=250)
@given(primaries | shaped("{{1*{{{}}}}}||{{}}@5", primaries), st.data())
def test_a_damaged_text_is_read_or_refused_with_a_caret(text, data):
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text("[](){}'\"=:,|&*/@!- 0a\0é", max_size=2))
    text = text[:start] + damage + text[start + data.draw(st.integers(0, 4)) :]
    try:
        requirement = parse(text)
    except ResreqError as error:
        assert 0 <= error.position <= len(text)
    else:
        assert parse(canonical(requirement)) == requirement
