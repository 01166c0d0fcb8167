"""What users of xargs and GNU parallel type."""

import shlex
from inspect import signature

import pytest

from xce.cli.map.arguments import check_command, normalize_argv, split_items
from xce.cli.map.command import map_
from xce.model.errors import XceError


def read(line):
    words = normalize_argv(shlex.split(line))
    command, _ = split_items(tuple(words[words.index("--") + 1 :] if "--" in words else ()))
    check_command(command, words[words.index("-I") + 1] if "-I" in words else None, has_programs=False)
    return shlex.join(words)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gzip -k -h", "-- gzip -k -h"),
        ("-k -- grep -- -m", "-k -- grep -- -m"),
        ("-0 -r -n 1 -P 8 gzip", "-0 -P 8 -- gzip"),
        ("-0rkn1 -P8 -I% cp % x", "-0 -k -P 8 -I % -- cp % x"),
        ("--no-run-if-empty --max-args=1 -L1 -j100% -a - wc", "-a - -- wc"),
        ("--name -x --jobs=2 --tag echo ::: -a", "--name=-x --jobs 2 --tag -- echo ::: -a"),
        ("grep -E 'a{2}'", "-- grep -E 'a{2}'"),
        ("-I @ echo '{%}' '{1}' @", "-I @ -- echo '{%}' '{1}' @"),
    ],
)
def test_what_is_understood(typed, meant):
    assert read(typed) == meant


def test_no_flag_swallows_the_command():
    flags = [name for name, each in signature(map_).parameters.items() if each.default is False]
    for flag in (f"--{name.replace('_', '-')}" for name in flags):
        assert normalize_argv([flag, "echo"]) == [flag, "--", "echo"]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("-n 100 rm", "split -l"),
        ("-N0 date", "-I {}"),
        ("-0t rm", "--dry-run"),
        ("--replace echo {}", "-I"),
        ("-d, echo", "tr ,"),
        ("--joblog=log echo", "--rerun"),
        ("-j 50% echo", "a number of items"),
        ("-j-1 echo", "a number of items"),
        ("echo :::: list", "-a FILE"),
        ("echo ::: a b ::: 1 2", "one list"),
        ("convert {1} out/{1.}.png", "write {}"),
        ("env CUDA_VISIBLE_DEVICES={%} train {}", "ngpus_physical"),
        ("'sort {} > {.}.out'", "sh -c 'sort {} > {.}.out'"),
        ("'gzip -9'", "sh -c 'gzip -9 {}'"),
        ("-k", "No command is given"),
        ("-I '' echo", "needs a placeholder"),
    ],
)
def test_what_is_refused_names_the_equivalent(typed, advice):
    with pytest.raises(XceError) as refusal:
        read(typed)
    assert advice in str(refusal.value)
