"""Runs the `xce` command as `python -m xce.cli`."""

from xce.cli import main

main()
