import codecs

import pytest

from xce.util.encoding import decode

TEXT = "caf\u00e9 \u20ac5\r\nnext\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    assert decode(TEXT.encode(encoding)) == TEXT


def test_big_endian_utf16():
    assert decode(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")) == TEXT


def test_a_stray_byte_does_not_spoil_the_rest():
    assert decode("caf\u00e9 ".encode() + b"f\xfcr \xe9") == "caf\u00e9 f\u00fcr \u00e9"
