"""Rewrite the generated reference pages."""

from tools.reference import GENERATORS, ROOT

for generator in GENERATORS:
    (ROOT / generator.PAGE).write_text(generator.render())
    print(generator.PAGE)
