"""Rendering chat templates as transformers does, in Jinja2's sandbox and within limits.

A template is a program that came with the model. The sandbox keeps it from Python's objects, and
a budget keeps it from filling the memory or running for ever.
"""

import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ...format.errors import FormatError

MAX_TEMPLATE_CHARACTERS = 1 << 20  # the longest in use have tens of thousands
# A template may write this much, and more in proportion to what it is given.
_CHARACTERS, _CHARACTERS_A_GIVEN_ONE = 1 << 20, 16
_CPU_SECONDS, _CPU_SECONDS_A_GIVEN_CHARACTER = 2.0, 2e-5
_MAX_INTEGER_BITS = 1 << 12
# The names under which APIs pass a message's reasoning, the one that wins first.
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Filters that only select from their input. Templates call them on the whole chat inside loops.
_SELECTING = re.compile(r"length|count|first|last|d|default|items|(select|reject)(attr)?|map")
# Filters and methods whose result grows with a number that they are given.
_PADDING = re.compile(r"center|[lr]just|zfill|expandtabs|indent|batch|slice|tojson|round|to_bytes")
_FORMAT_WIDTH = re.compile(r"[%:][^%{}a-zA-Z]{0,9}?([0-9]{5}|\*|\{)")


class _Budget:
    def __init__(self, given: int) -> None:
        self._limit = _CHARACTERS + _CHARACTERS_A_GIVEN_ONE * given
        self._seconds = _CPU_SECONDS + _CPU_SECONDS_A_GIVEN_CHARACTER * given
        self._deadline, self._written = time.thread_time() + self._seconds, 0

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise TemplateError(f"it is over the limit of {self._seconds:.0f} seconds")

    def expect(self, characters: float) -> None:
        self.tick()
        if characters > self._limit:
            raise TemplateError(f"it is over the limit of {self._limit:,} characters")

    def measure(self, value: object) -> int:
        size = _size(value, self._limit)
        self.expect(size)
        return size

    def write(self, value: object) -> None:
        """Count text that is held until a block ends. A macro's is counted again by its caller."""
        self._written += self.measure(value)
        self.expect(self._written / 8)

    def call(self, name: str, function: Callable[..., Any], /, *values: Any, **named: Any) -> Any:
        """Refuse a call whose result would be too large, before it is made if that is costly."""
        operands = [getattr(function, "__self__", None), *values, *named.values()]
        if _PADDING.fullmatch(name):
            sizes = sorted(abs(v) if isinstance(v, int) else self.measure(v) for v in operands)
            lines = sum(str(v).count("\n") + 1 for v in operands if isinstance(v, str))
            self.expect(max(sizes[-1], sizes[-2] * lines if name == "indent" else 0))
        elif name in ("join", "replace", "wordwrap", "translate"):
            self.expect(self._inserted(name, operands))
        elif name in ("format", "format_map", "%"):
            layout = next((value for value in operands if isinstance(value, str)), "")
            fields = layout.count("%") + layout.count("{")
            is_padded = _FORMAT_WIDTH.search(layout)
            self.expect(float("inf") if is_padded else fields * self.measure(operands) / 8)
        result = function(*values, **named)
        self.measure(result)
        return result

    def _inserted(self, name: str, operands: list[Any]) -> int:
        """Return how much a call may write that puts one text between the parts of another."""
        texts = [value for value in operands if isinstance(value, str)]
        if name == "replace" and len(texts) == 3:
            return texts[0].count(texts[1]) * len(texts[2])
        sized = [len(v) for v in operands if isinstance(v, str | list | tuple | range | dict)]
        most, second = sorted([0, 0, *sized])[:-3:-1]
        return most * second


_budget: ContextVar[_Budget] = ContextVar("budget")


def _size(value: object, limit: float = float("inf")) -> int:
    """Return about how long the value is as text, or something over the limit."""
    size, waiting = 0, [value]
    while waiting and size <= limit:
        value = waiting.pop()
        size += len(value) if isinstance(value, str | bytes) else 1
        if isinstance(value, Namespace):
            value = object.__getattribute__(value, "_Namespace__attrs")
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise TemplateError(f"a number is over the limit of {_MAX_INTEGER_BITS} bits")
    return size


def _each_in_time(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.tick()
        yield item


def _measured(value: object) -> object:
    _budget.get().measure(value)
    return value


def _written(value: object) -> object:
    _budget.get().write(value)
    return value


class _Metering(NodeTransformer):
    """Sends loops, literals and output, which the sandbox has no hooks for, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through(_each_in_time, node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            meter = _written if isinstance(node, nodes.Output) else _measured
            node.nodes = [self._through(meter, part) for part in node.nodes]
        is_value = getattr(node, "ctx", "load") == "load"
        if is_value and isinstance(node, nodes.List | nodes.Dict | nodes.Tuple | nodes.Concat):
            return self._through(_measured, node)
        return node

    def _through(self, meter: Callable[[Any], Any], value: nodes.Node) -> nodes.Expr:
        return nodes.Filter(value, meter.__name__, [], [], None, None, lineno=value.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        # The optimizer would run filters on constants while it compiles.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions
        )
        self.filters["tojson"] = _to_json
        for name, function in self.filters.items():
            if not _SELECTING.fullmatch(name):
                self.filters[name] = _metered(name, function)
        self.filters |= {meter.__name__: meter for meter in (_each_in_time, _measured, _written)}
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        del self.globals["lipsum"]  # it writes as much as it is told to

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget, numbers = _budget.get(), [n for n in (left, right) if isinstance(n, int)]
        if operator == "*" and len(numbers) == 1:
            budget.expect(numbers[0] * budget.measure(right if numbers[0] is left else left))
        elif operator == "**" and len(numbers) == 2:
            budget.expect(right * left.bit_length())
        elif operator == "%":
            budget.measure(right)
        return budget.call(operator, self.binop_table[operator], left, right)

    def call(self, context: Context, function: Any, /, *values: Any, **named: Any) -> Any:
        name, call = getattr(function, "__name__", ""), super().call
        if name == "join":
            values = tuple(map(_listed, values))

        def run(*values: Any, **named: Any) -> Any:
            return call(context, function, *values, **named)

        # The sandbox wraps `format`, and keeps the method itself in `__wrapped__`.
        method = getattr(function, "__wrapped__", function)
        run.__self__ = getattr(method, "__self__", None)  # type: ignore[attr-defined]
        return _budget.get().call(str(name), run, *values, **named)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)  # Jinja2 reads from its attributes what to pass first
    def run(*values: Any, **named: Any) -> Any:
        budget = _budget.get()
        values = tuple(map(_listed, values))
        budget.measure(values)
        return budget.call(name, function, *values, **named)

    return run


def _listed(value: Any) -> Any:
    """A generator's length and size show only once it has run."""
    return list(map(_written, value)) if isinstance(value, Iterator) else value


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja2's own filter escapes HTML and sorts keys, which models were not trained on."""
    pieces = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout).iterencode(value)
    return "".join(_listed(pieces))


@contextmanager
def _within_budget(given: int, failure: str) -> Iterator[None]:
    token = _budget.set(_Budget(given))
    try:
        yield
    except Exception as error:  # a template is a program, and can fail in any way
        raise FormatError(f"{failure} ({type(error).__name__}: {error!s:.300})") from None
    finally:
        _budget.reset(token)


def parse_template(source: str, failure: str) -> tuple[_Sandbox, nodes.Template]:
    """Raise a FormatError that starts with `failure` unless this is a Jinja template."""
    with _within_budget(0, failure):
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TemplateError(f"it is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
        sandbox = _Sandbox()
        return sandbox, sandbox.parse(source)


class ChatTemplate:
    """Any number of threads may share one. `label` names the model in errors."""

    def __init__(self, source: str, label: object) -> None:
        self._failure = f"{label}: cannot use its chat template"
        self._takes_tools = "tools" in source
        sandbox, tree = parse_template(source, self._failure)
        with _within_budget(0, self._failure):
            tree = _Metering().visit(tree).set_environment(sandbox)
            self._template: Template = sandbox.from_string(tree)

    def render(self, chat: Iterable[Any], guarded: Iterable[str] = (), /, **variables: Any) -> str:
        """Refuse a chat that has one of the `guarded` tokens in its text."""
        messages = _plain_messages(chat)
        variables = {"tools": None, "documents": None, **_plain(variables), "messages": messages}
        if variables["tools"] and not self._takes_tools:
            raise ValueError(
                f"{self._failure} with tools, since it never shows them to the model; leave them "
                "out, or convert the model with another --chat-template"
            )
        given = [variables[key] for key in ("messages", "tools", "documents")]
        written = json.dumps(given, ensure_ascii=False) if guarded else ""
        for token in filter(written.__contains__, guarded):
            raise ValueError(
                f"a message holds the control token {token:.80}, which this model's "
                "sanitize_control_tokens keeps out of chats; take it out of the message"
            )
        with _within_budget(_size(variables), self._failure):
            text = self._template.render(variables)
            _measured(text)
            return text


def _plain_messages(messages: Iterable[Any]) -> list[dict[str, Any]]:
    """Return a chat as transformers hands it to a template, from dicts or an SDK's objects."""
    chat = _plain(list(messages))
    if not chat or not all(isinstance(message, dict) for message in chat):
        raise ValueError('a chat is a list of messages, such as {"role": …, "content": …}')
    result = []
    for given in chat:
        message = {key: value for key, value in given.items() if value is not None}
        if stated := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": stated[0]} | message | {"reasoning_content": stated[0]}
        result.append(message)
    return result


def _plain(value: Any) -> Any:
    """Return JSON's types only, so that a template can call no method of the caller's objects."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):  # pydantic's
        value = value.model_dump()
    elif getattr(value, "shape", None) == ():  # a numpy scalar
        value = value.item()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return f"<{type(value).__name__}>"
