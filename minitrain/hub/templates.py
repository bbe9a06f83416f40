"""Chat templates: small programs in Jinja that come with a model, and so run in a sandbox."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minitrain.chat import Message

DEFAULT_MARK = "{# minitrain's default #}"
LONGEST, SLOWEST = 1_000_000, 2  # characters, and seconds of the processor, for one conversation


def default_template(start: str, end: str) -> str:
    """For a model that has none: `User:` or `Assistant:` on a line, and then what was said."""
    start, end = (json.dumps(text, ensure_ascii=False) for text in (start, end))
    return (
        DEFAULT_MARK + "{{ " + start + " }}{% for message in messages %}"
        "{{ message.role | capitalize }}:\n{{ message.content }}"
        "{{ " + end + " if message.role == 'assistant' }}{{ '\\n' }}"
        "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
    )


class Template:
    """A chat template, with the variables of `transformers`. It raises `ValueError`."""

    def __init__(self, source: str, special_tokens: dict[str, Any], today: date) -> None:
        self._sandbox = _Sandbox()
        offered = {"raise_exception": _refuse, "strftime_now": today.strftime}
        try:
            self._compiled = self._sandbox.from_string(
                self._sandbox.with_checks(source),
                special_tokens | offered | {"tools": None, "documents": None},
            )
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ValueError(f"the model's chat template is not valid Jinja ({error})") from None

    def render(self, messages: Sequence[Message], open_reply: bool = False) -> str:
        """With `open_reply`, the text ends where the assistant's next words would begin."""
        self._sandbox.deadline = time.thread_time() + SLOWEST
        parts, length = [], 0
        try:
            for part in self._compiled.generate(
                messages=list(messages), add_generation_prompt=open_reply
            ):
                parts.append(part)
                _check_length(length := length + len(part))
        except Exception as error:  # it is a program, and can raise anything
            raise ValueError(f"the model's chat template refuses it ({error})") from None
        return "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from reaching out. This one also limits its work."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.deadline = 0.0
        self.filters |= {"tojson": _to_json, "checked": self._checked, "each": self._each_checked}

    def with_checks(self, source: str) -> nodes.Template:
        """Work can pile up only in loops, calls and variables, so we check at each of those."""
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "each", [], [], None, None, lineno=loop.lineno)
        for line in list(tree.find_all(nodes.Assign)):
            line.node = nodes.Filter(line.node, "checked", [], [], None, None, lineno=line.lineno)
        return tree.set_environment(self)  # type: ignore[return-value]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        checked = [self._checked(context, argument) for argument in args]
        return self._checked(context, super().call(context, function, *checked, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Tell the size of a product or a power before it is made."""
        for value, times in (left, right), (right, left):
            if isinstance(times, int) and isinstance(value, str | list | tuple):
                _check_length(len(value) * times)
        if isinstance(left, int) and isinstance(right, int):
            _check_length(left.bit_length() * (right if operator == "**" else 1))
        return super().call_binop(context, operator, left, right)

    @pass_context  # or Jinja would call it while it compiles
    def _checked(self, context: Context, value: Any) -> Any:
        if time.thread_time() > self.deadline:
            _refuse(f"it works on one conversation for over the limit of {SLOWEST} seconds")
        if isinstance(value, str | list | tuple):
            _check_length(len(value))
        return value

    @pass_context
    def _each_checked(self, context: Context, values: Iterable[Any]) -> Iterator[Any]:
        return (self._checked(context, value) for value in values)


def _check_length(length: int) -> None:
    if length > LONGEST:
        _refuse(f"it makes over the limit of {LONGEST:,} characters of one conversation")


class _Generation(Extension):
    """Some templates put replies in a `generation` block. We find them without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter is for web pages, and would escape < and >."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
