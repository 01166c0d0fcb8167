"""The reference page for bsub's options, from the declarations in `xce.model.spec` and the option table."""

from itertools import groupby

from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.spec_builder import option_of
from xce.model.spec import ATTRIBUTES, CHANGEABLE_AFTER_START, KEYWORDS, OWNER_ONLY_FIELDS

PAGE = "docs/reference/job-options.md"

_INTRODUCTION = """\
# Job options

<!-- Generated from src/xce/model/spec.py by `python -m tools.reference`. Do not edit. -->

The options of [`bsub`](../user/lsf.md#bsub) and of `#BSUB` lines. Any other option is rejected.

- **bmod** says whether `bmod` takes the option: only while the job is *pending*, or *always*, even after its start.
  *Owner* means that an administrator may not change it for another user.
  An option followed by `n`, such as `-Wn`, resets it.
- **Python** is the keyword of [`Client.submit`](../user/python.md). Pass any other option in `extra_args`.

`-R`, `-env` and `-f` may be repeated; of other repeats, [the last wins](../user/lsf.md#differences-from-lsf).
`-env` passes only what it lists, so write `-env "all, A=1"` to add a variable.

## Honoured options

| Option | Meaning | bmod | Python |
|---|---|---|---|
"""

_IGNORED = """
## Ignored options

These are accepted, shown by `xce check` and `bjobs -l`, and have no effect.

| Options | XCE has no |
|---|---|
"""

_ESUB = """
## Names in an esub

An [esub](../admin/site-hooks.md#esub) reads and changes these options by these names.

| Option | Parameter |
|---|---|
"""


def render() -> str:
    text = _INTRODUCTION
    for option in JOB_OPTIONS.values():
        if option.parse:
            usage = f"{option.name} {option.value}".strip()
            keywords = ", ".join(f"`{name}`" for name, each in KEYWORDS.items() if option_of(each) == option.name)
            text += f"| `{usage}` | {option.help[0].upper()}{option.help[1:]} | {_bmod_rule(option)} | {keywords} |\n"
    ignored = sorted((option for option in JOB_OPTIONS.values() if not option.parse), key=_missing_feature)
    text += _IGNORED
    for feature, options in groupby(ignored, _missing_feature):
        text += f"| {' '.join(f'`{option.name}`' for option in options)} | {feature} |\n"
    text += _ESUB
    for option in (each.option for each in ATTRIBUTES.values() if each.option and each.option.esub):
        text += f"| `{option.name}` | `{option.esub}` |\n"
    return text


def _bmod_rule(option) -> str:
    # -wa and -wt make the one field `warning`. bmod accepts -json and -yaml, but does not read their files.
    fields = {"warning" if name.startswith("warning_") else name for name in option.fields} & ATTRIBUTES.keys()
    if not fields:
        return "always" if option.name == "-a" else "no"
    return ("always" if fields <= CHANGEABLE_AFTER_START else "pending") + ", owner" * bool(fields & OWNER_ONLY_FIELDS)


def _missing_feature(option) -> str:
    return option.help.removeprefix("ignored: XCE has no ")
