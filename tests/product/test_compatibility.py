"""A program that was written against a release still finds all that the release offered."""

import argparse
import inspect
import json
import pkgutil
import subprocess
import sys
import tomllib
from inspect import Parameter
from pathlib import Path

import pytest

import minitrain as mt
from minitrain.cli import build_parser

LISTS = tomllib.loads(Path(__file__).with_name("offered.toml").read_text(encoding="utf-8"))
OFFERED = {key: text.splitlines() for key, text in LISTS.items()}
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def broken_calls(promised, actual):
    """Say how a call of the first function could fail on the second, or mean something else."""
    old, new = (inspect.signature(fn).parameters for fn in (promised, actual))
    for index, (name, was) in enumerate(old.items()):
        if was.kind in GATHERING:
            if was.kind not in [now.kind for now in new.values()]:
                yield f"{was} is gone"
        elif (now := new.get(name)) is None:
            yield f"{name} is gone"
        elif was.kind in BY_POSITION and (now.kind, list(new).index(name)) != (was.kind, index):
            yield f"{name} has moved"
        elif was.default is not was.empty and (
            now.default is now.empty or was.default not in (..., now.default)
        ):
            yield f"{name} has lost its default"
    for name, now in new.items():
        if name not in old and now.default is now.empty and now.kind not in GATHERING:
            yield f"{name} is new, and has no default"


def test_every_name_is_there_and_takes_the_arguments_that_it_took():
    breaks = []
    for line in OFFERED["names"]:
        name, _, parameters = line.partition("(")
        found = pkgutil.resolve_name(name)
        if parameters:
            promised = eval(f"lambda {parameters[:-1]}: None")
            breaks += [f"{name}: {how}" for how in broken_calls(promised, found)]
    assert breaks == []


@pytest.mark.parametrize(
    ("changed", "how"),
    [
        (lambda a, b=1, c=2, **more: None, None),
        (lambda a, c=1, **more: None, "b is gone"),
        (lambda a, c=2, b=1, **more: None, "b has moved"),
        (lambda a, *, b=1, **more: None, "b has moved"),
        (lambda a, b=2, **more: None, "b has lost its default"),
        (lambda a, b=1: None, "**more is gone"),
        (lambda a, b=1, *, c, **more: None, "c is new, and has no default"),
    ],
)
def test_each_kind_of_break_is_noticed(changed, how):
    assert next(broken_calls(lambda a, b=1, **more: None, changed), None) == how


def flags_of(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags_of(subparser, f"{command} {name}")
        elif action.dest != "help":
            for flag in action.option_strings or [action.metavar]:
                yield from (f"{command} {flag} {x}".strip() for x in action.choices or [""])


def test_the_flags_are_those_on_the_list():
    assert set(flags_of(build_parser(), "minitrain")) == set(OFFERED["flags"])


def test_a_new_public_name_is_put_on_the_list():
    listed = {line.partition("(")[0] for line in OFFERED["names"]}
    assert {f"minitrain.{name}" for name in mt.__all__} - listed == set()


def test_the_plans_json_has_every_key(minitrain):
    def keys_of(value, path):
        if isinstance(value, list):
            return keys_of(value[0], path)
        if not isinstance(value, dict):
            return {".".join(path)}
        return {key for name, part in value.items() for key in keys_of(part, [*path, name])}

    keys = keys_of(json.loads(minitrain("plan --json").out), [])
    assert set(OFFERED["plan_json"]) - keys == set()


def test_the_course_needs_no_torch_and_the_package_loads_it_on_first_use():
    script = """
import sys, minitrain as mt
from minitrain.cli import main
assert main(["course", "new", "work", "--chapters", "4"]) == 0 and "torch" not in sys.modules
assert mt.measure.memory.Memory and mt.optim.decay_groups and "Sharded" in dir(mt)
from minitrain import *
assert GPT is mt.model.GPT and not hasattr(mt, "nonsense")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
