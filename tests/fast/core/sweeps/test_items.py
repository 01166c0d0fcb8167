import io
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xce.model.errors import XceError
from xce.model.items import MAX_ITEM_BYTES, Items, parse_ranges, read_items, select_items
from xce.worker.shepherd.placeholders import Template

NASTY = b"""a  b; touch hacked $(touch hacked) `touch hacked` "' \\ * {} \xff\n$HOME"""


def read(data, **options):
    return list(read_items(io.BytesIO(data), "list.txt", **options))


@pytest.mark.parametrize(
    "data",
    [
        "a b\ncafé\n".encode(),
        "a b\ncafé".encode(),
        "a b\r\ncafé\r\n".encode(),
        "a b\rcafé\r".encode(),
        "\n \na b\n\n\t\r\ncafé\n\n  ".encode(),
        "a b\r\ncafé\r\n".encode("utf-8-sig"),
        "a b\r\ncafé\r\n".encode("utf-16"),
        "\ufeffa b\ncafé\n".encode("utf-16-be"),
        "a b\ncafé\n".encode("utf-32"),
    ],
)
def test_a_list_as_people_save_it(data):
    assert read(data) == [b"a b", "café".encode()]


def test_lines_are_otherwise_kept_as_they_are():
    lines = [b" padded ", b"caf\xe9", b'"quoted"', b"# no comment", b"-n", b"twice", b"twice"]
    assert read(b"\n".join(lines)) == lines


def test_between_nuls_only_empty_items_are_skipped():
    assert read(b"\0a\r\n\0\0 \0\xff\xfeb", null=True) == [b"a\r\n", b" ", b"\xff\xfeb"]


@pytest.mark.parametrize("data", [b"", b"\n\r\n", b"\xef\xbb\xbf"])
def test_an_empty_list(data):
    assert read(data) == []


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"a\0b\0", "list.txt has a NUL byte.*add -0"),
        (b"a\n" + b"x" * (MAX_ITEM_BYTES + 1) + b"\nb", "more than 100,000 bytes"),
        ("abc".encode("utf-16")[:-1], "is not valid UTF-16"),
    ],
    ids=["nul", "long", "cut"],
)
def test_a_list_that_is_refused(data, complaint):
    with pytest.raises(XceError, match=complaint):
        read(data)


@given(st.lists(st.sampled_from([b"", b" ", b"a", b" b\t", b"x" * 30_000, b"y" * 65_535]), max_size=12), st.booleans())
def test_no_item_is_cut_where_blocks_or_chunks_meet(lines, is_crlf):
    assert read((b"\r\n" if is_crlf else b"\n").join(lines)) == [line for line in lines if line.strip()]


def test_a_long_list_has_few_pieces():
    pieces = read_items(io.BytesIO(b"some/long/path/to/a/file\n" * 10**6), "").pieces()
    assert sum(piece.count for piece in pieces) == 10**6
    assert len(pieces) < 400


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1-3", "1 2 3"), ("0-6:3, 9", "0 3 6 9"), ("08-10", "08 09 10"), ("1-0", ""), ("5,1-2,5", "5 1 2 5")],
)
def test_ranges(text, expected):
    assert list(parse_ranges(text)) == expected.encode().split()


@pytest.mark.parametrize("text", ["", "a-z", "9-1", "1-5:0", "-1", "1-99999999999999"])
def test_ranges_that_are_refused(text):
    with pytest.raises(XceError):
        parse_ranges(text).pieces()


def test_choosing_items_across_pieces():
    items = parse_ranges("001-3,7,100001-200000")
    *_, chosen = select_items(items.pieces(), [range(2, 6), range(9, 10), range(20, 100_005)], items.blocks.get)
    assert list(chosen)[:6] == [b"002", b"003", b"7", b"100001", b"100005", b"100016"]
    assert chosen.pieces()[-1].block is None
    with pytest.raises(XceError, match="no NUL"):
        Items.of([b"a\0b"])


def filled(words, item, placeholder=b""):
    variables = {}
    return Template(words, placeholder).fill(item, 7, variables), variables


def test_placeholders():
    words, variables = filled(b"cp {} x{.}y {/} {//} {/.} {#} {1} {a,b}".split(), b"in/{#}.tar.gz")
    assert words == b"cp in/{#}.tar.gz xin/{#}.tary {#}.tar.gz in {#}.tar 7 {1} {a,b}".split()
    assert variables == {b"XCE_ITEM": b"in/{#}.tar.gz", b"XCE_ITEM_NUMBER": b"7"}
    assert filled([b"gzip", b"-c"], NASTY)[0] == [b"gzip", b"-c", NASTY]


@pytest.mark.parametrize(
    ("placeholder", "words", "expected"),
    [
        (b"%", b"find % -exec cp {} {.}% ;", b"find a.b -exec cp {} aa.b ;"),
        (b"file", b"file file", b"file a.b"),
        (b"{}", b"curl site", b"curl site"),
        (b"{}", b"{} {#}", b"a.b 7"),
        (b"[x]", b"sh -c x={};cat<[x]", b'sh -c x={};cat<"${XCE_ITEM}"'),
    ],
)
def test_another_placeholder(placeholder, words, expected):
    assert filled(words.split(), b"a.b", placeholder)[0] == expected.split()


@pytest.mark.parametrize("shell", [b"sh -c", b"env bash -o pipefail -ec"])
@pytest.mark.parametrize(
    "script",
    [
        b"printf %s {}",
        b'printf %s "{}"',
        b"printf %s '{}'",
        b"""x="it's"; y='"'; z=\\'; printf %s {}""",
        b'printf %s "$(printf %s {})"',
        b"""printf %s "$(printf %s '{}')" """,
        b"[ $(( ({#} + 1) * {#} )) = 56 ] && [ ${#} = 0 ] && (printf %s {})",
    ],
)
def test_no_shell_reads_an_item(shell, script, tmp_path):
    words, variables = filled([*shell.split(), script], NASTY)
    result = subprocess.run(words, env={b"PATH": b"/usr/bin:/bin", **variables}, cwd=tmp_path, capture_output=True)
    assert (result.stdout, list(tmp_path.iterdir())) == (NASTY, [])
