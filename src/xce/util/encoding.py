"""Decodes the text files that users give XCE: configuration, scripts, lists and logs.

A file is UTF-8 unless its byte order mark says otherwise. Nothing is guessed from its content. The b* commands import
this module, so it may import only built-in modules.
"""

import codecs
import io

UTF8 = "utf-8-sig"

_BYTE_ORDER_MARKS = {  # UTF-32 comes first, since its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def declared_encoding(start: bytes) -> str:
    """Return the encoding that the byte order mark at a file's start declares, or else `UTF8`."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), UTF8)


def text_reader(file: io.BufferedReader, newline: str | None = None) -> io.TextIOWrapper:
    """Read a binary file as text, without its byte order mark. Stray bytes in UTF-8 are read as Windows-1252."""
    encoding = declared_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding, "xce-cp1252" if encoding == UTF8 else "replace", newline)


def decode(data: bytes) -> str:
    """Decode a whole file as `text_reader` does. Line ends are left as they are."""
    return text_reader(io.BufferedReader(io.BytesIO(data)), newline="").read()


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("xce-cp1252", _as_cp1252)
