import pytest

from xce.resreq import (
    Affinity,
    ComputeUnit,
    Kind,
    Name,
    Number,
    Operation,
    Phase,
    Primary,
    ResreqError,
    Span,
    Text,
    Unary,
    Usage,
    canonical,
    format_amount,
    parse,
    parse_size,
)
from xce.resreq.names import BUILT_IN, MB

KNOWN = {**BUILT_IN, "bigmem": Kind.BOOLEAN, "rack": Kind.STRING, "licA": Kind.SHARED, "scratch": Kind.CONSUMABLE}

SPELLINGS = {
    "": "",
    " order[] select[] ": "",
    "swap>15 && bigmem order[ut]": "select[swp>15 && bigmem] order[ut]",
    "(!bigmem)": "select[!bigmem]",
    "bigmem select[mem>1]": "select[bigmem && mem>1]",
    "rusage [mem = 100,]select[type=any]": "select[type==any] rusage[mem=100]",
    "SELECT[bigmem] && Span[hosts=1], same[model]": "select[bigmem] span[hosts=1] same[model]",
    "select[mem>0.5gb && tmp>=1T && swp>512K]": "select[mem>512 && tmp>=1048576 && swp>0.5]",
    "select[((mem>1)) && (a || b) && (c && d)]": "select[mem>1 && (a || b) && c && d]",
    "select[mem-(swp-1)>(2+3)*4]": "select[mem - (swp - 1)>(2 + 3) * 4]",
    "select[hname!=\"n-1\" && model=='A2.4']": "select[hname!='n-1' && model==A2.4]",
    "select[defined (scratch) && -cpu<0]": "select[defined(scratch) && -r1m<0]",
    "order[!-slots:maxslots:slots]": "order[-slots:maxslots]",
    "rusage[mem=2GB/task:swap=1/host, licA=0.5/job]": "rusage[mem=2048/task,swp=1/host,licA=0.5/job]",
    "rusage[mem=2:swp=5:duration=1h, licA=1:duration=90s]": (
        "rusage[mem=2:duration=60,swp=5:duration=60,licA=1:duration=90s]"
    ),
    "rusage[mem=1:decay=1]": "rusage[mem=1]",
    "rusage[mem=(500 400 300):duration=(20 10):decay=(0 1)]": "rusage[mem=(500 400 300):duration=(20 10):decay=(0 1)]",
    "rusage[mem=20:licA=1||mem=20:licB=1]": "rusage[mem=20,licA=1 || mem=20,licB=1]",
    "rusage[ngpus_excl_p=1.00:gmodel=K80#12G]": "rusage[ngpus_physical=1:gmodel=K80:gmem=12288]",
    "span[hosts=-1]": "span[hosts=-1]",
    "span[ptile='!',HP:8,SGI:2]": "span[ptile='!',HP:8,SGI:2]",
    "span[ptile=!]": "span[ptile='!']",
    "span[stripe=2]": "span[stripe=2]",
    "cu[excl:maxcus=2:type=rack]": "cu[type=rack:maxcus=2:excl]",
    "affinity[core]": "affinity[core(1)]",
    "affinity[cpu*8]": "affinity[thread(1)*8]",
    "affinity[distribute=pack(mcm=1)]": "affinity[core(1):distribute=pack(numa=1)]",
    "{select[a]}": "select[a]",
    "2 * {a}+{b span[ptile=2]}": "2*{select[a]} + {select[b] span[ptile=2]}",
    "{1*{a} + 2*{b}} same[model]": "{1*{select[a]} + 2*{select[b]}} same[model]",
    "{a}||{1*{b}+1*{c}}@4": "{select[a]} || {1*{select[b]} + 1*{select[c]}}@4",
}

# The text has a ^ in front of the fault.
FAULTS = {
    "select[mem>^]": 'Expected number, string, name, or "(" but found end of section',
    "select[mem>1^": '"]" but found the end',
    "select[mem>1]^}": 'Expected the end but found "}"',
    "select[(mem>1^]": '")"',
    "select[bigmem ^& mem]": 'Write "&&"',
    "select[hname==^'n1]": "never closed",
    "select[hname==^'']": "cannot be empty",
    "select[hname==^n-1]": "Quote one with punctuation",
    "select[^model]": "model is a string",
    "select[mem>^'x']": "not a string resource",
    "select[^bigmen]": 'Unknown resource "bigmen". Did you mean "bigmem"?',
    "select[mem>^4X]": '"4X"',
    "mem=20^:swp=1": 'Join conditions with "&&"',
    "^rusag[mem=1]": 'Did you mean "rusage"?',
    "select[bigmem] ^select[mem>1]": "duplicate section",
    "rusage[^memory=1]": 'Did you mean "mem"?',
    "rusage[^lica=1]": 'Did you mean "licA"?',
    "rusage[mem=1:^duraton=5]": 'Did you mean "duration"?',
    "rusage[mem=^1024ma]": "Expected an amount",
    "rusage[mem=^-5]": "Expected an amount",
    "rusage[mem=^9Z]": "too large",
    "rusage[mem=1/^tsk]": 'Did you mean "task"?',
    "rusage[mem=1,^mem=2]": "reserved twice",
    "rusage[^bigmem=1]": "cannot be reserved",
    "rusage[^ngpus=1]": 'Did you mean "ngpus_physical"?',
    "rusage[ngpus_physical=^0.5]": "whole",
    "rusage[ngpus_physical=1/^job]": "Expected task or host",
    "rusage[mem=(1 ^2):duration=5]": "cannot grow",
    "rusage[^mem=(2 1)]": "needs a duration",
    "rusage[mem=1 ^swp=1]": 'Expected ":" or ","',
    "rusage[mem=1] ^|| rusage[swp=1]": "Alternatives go in braces",
    "order[^model]": "ordered by numbers",
    "span[^host=1]": 'Did you mean "hosts"?',
    "span[ptile=^0]": "whole number from 1",
    "span[hosts=1:^ptile=2]": "A span is one of",
    "span[hosts^]": 'Expected "=" and a value',
    "same[^mem]": "changes as jobs run",
    "cu[pref=bestfit:^balance]": "cannot go with",
    "affinity[core(1):^socket(1)]": "one kind of unit",
    "affinity[core(1):membind=^local]": "localonly or localprefer",
    "^{bigmem} + 2*{bigmem}": "Only the last term",
    "^0*{bigmem}": "whole number from 1",
    "{bigmem}@^5 || {bigmem}": "tried at once",
    "1*{bigmem} ^span[hosts=1]": "go inside the braces",
    "^1*{cu[excl]} + 1*{bigmem}": "cannot be used in a compound",
    "1*{^1*{bigmem}}": "not further terms",
}

TOO_LARGE = {
    "100,000 characters": "bigmem && " * 10_000 + "bigmem",
    "Operators may nest 64": "!" * 5000 + "bigmem",
    "Braces may nest 64": "{" * 5000 + "bigmem" + "}" * 5000,
    "Parentheses nest": "rusage[mem=" + "(" * 5000 + ")" * 5000 + "]",
    "256 terms": "+".join(["1*{bigmem}"] * 257),
    "256 branches": "||".join(["{bigmem}"] * 257),
    "64 options": f"rusage[{'||'.join(f'mem={n}' for n in range(65))}]",
    "10,000,000": "span[ptile=10000001]",
    "ten years": "rusage[mem=1:duration=100000h]",
}

UNAMBIGUOUS = 8  # of the real strings that are wrong or doubtful


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_spelling_has_one_canonical_form(text):
    assert canonical(parse(text)) == SPELLINGS[text]
    assert parse(SPELLINGS[text]) == parse(text)


def test_operators_bind_as_in_lsf():
    a, b, c, d, e, f, g = map(Name, "abcdefg")
    product = Operation("*", (Unary("!", f), g))
    equality = Operation("==", (c, Operation("<", (d, Operation("+", (e, product))))))
    assert parse("a || b && c == d < e + !f * g").select == Operation("||", (a, Operation("&&", (b, equality))))


def test_the_right_side_of_a_string_resource_is_never_a_name():
    assert parse("rack==mem", KNOWN).select == Operation("==", (Name("rack"), Text("mem")))
    assert parse("rack==12", KNOWN).select == Operation("==", (Name("rack"), Text("12")))
    assert parse("scratch==12", KNOWN).select == Operation("==", (Name("scratch"), Number(12)))


def test_every_section_reaches_the_tree():
    text = (
        "rusage[mem=(900 300)/task:duration=5:decay=1,licA=0.25] span[block=3] same[type:model] "
        "cu[type=rack:pref=minavail:usablecuslots=2] "
        "affinity[core(2,same=numa,exclusive=(socket,alljobs))*3:cpubind=socket:membind=localonly:distribute=balance]"
    )
    assert parse(text, KNOWN) == Primary(
        rusage=((Usage("mem", (Phase(900 * MB, 300, True), Phase(300 * MB)), "task"), Usage("licA", (Phase(250),))),),
        span=Span("block", 3),
        same=("type", "model"),
        cu=ComputeUnit("rack", "minavail", min_tasks=2),
        affinity=Affinity("core", 2, 3, "numa", "socket", "alljobs", "socket", "localonly", "balance"),
    )


@pytest.mark.parametrize("marked", FAULTS)
def test_an_error_points_at_the_fault(marked):
    text = marked.replace("^", "")
    with pytest.raises(ResreqError) as caught:
        parse(text, KNOWN)
    message, shown, caret = str(caught.value).splitlines()
    assert FAULTS[marked] in message
    assert (shown, caret) == (f"  {text}", "  " + " " * marked.index("^") + "^")


def test_an_error_in_a_long_text_shows_its_surroundings_and_no_control_characters():
    with pytest.raises(ResreqError) as caught:
        parse("bigmem &&\n" * 100 + "\x1b[2J" + " && bigmem" * 100)
    _, shown, caret = str(caught.value).splitlines()
    assert len(shown) < 130
    assert shown[caret.index("^") :].startswith("?[2J")


@pytest.mark.parametrize("limit", TOO_LARGE)
def test_a_limit_is_stated(limit):
    with pytest.raises(ResreqError, match=limit):
        parse(TOO_LARGE[limit])


def test_long_flat_expressions_and_spare_parentheses_are_within_the_limits():
    assert len(parse(" && ".join(f"hname!=n{n}" for n in range(3000))).select.operands) == 3000
    assert parse("(" * 5000 + "a" + ")" * 5000) == parse("a")


@pytest.mark.parametrize(
    ("text", "shown"),
    [("4000", "4000 MB"), ("16g", "16 GB"), ("1.5 GiB", "1.5 GB"), ("512K", "512 KB"), ("0", "0 MB"), ("2T", "2 TB")],
)
def test_sizes_are_shown_as_they_were_written(text, shown):
    assert format_amount("mem", parse_size(text)) == shown


def test_every_real_string_reads_back_to_itself(shared_data):
    for text in (shared_data / "resreq-strings.txt").read_text().splitlines():
        assert parse(canonical(parse(text))) == parse(text), text


def test_a_doubtful_real_string_is_read_or_refused_with_a_caret(shared_data):
    read = 0
    for text in (shared_data / "resreq-doubtful.txt").read_text().splitlines():
        try:
            assert parse(canonical(parse(text))) == parse(text)
            read += 1
        except ResreqError as error:
            assert str(error).endswith("^")
    assert read == UNAMBIGUOUS
