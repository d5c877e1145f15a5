"""Telling whether a user's function has changed."""

import ast
import dis
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from re import Pattern
from types import CodeType, FunctionType, MethodType
from typing import Any

from snugbatch.core.digests import digest_json


def digest_function(function: Callable[..., Any]) -> str:
    """Hash its code, and the plain values and the functions of its own module that it uses. Comments do not count."""
    seen: list[FunctionType] = []

    def described(value: Any) -> Any:
        match value:
            case str() | bytes() | int() | float() | None:
                return repr(value)
            case list() | tuple():
                return list(map(described, value))
            case set() | frozenset():
                return sorted(map(repr, map(described, value)))
            case Mapping():
                return described(list(value.items()))
            case partial():
                return described([value.func, value.args, value.keywords])
            case MethodType():
                return described([value.__func__, getattr(value.__self__, "__dict__", None)])
            case CodeType():
                return described([value.co_code, value.co_consts, value.co_names])
            case FunctionType() if value not in seen and (not seen or value.__globals__ is seen[0].__globals__):
                seen.append(value)
                used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                return described([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
        return repr(value) if isinstance(value, Pattern) else getattr(value, "__qualname__", type(value).__qualname__)

    is_plain = isinstance(function, FunctionType | MethodType | partial)
    return digest_json(described(function if is_plain else function.__call__))  # type: ignore[operator]


def source_text(function: Callable[..., Any]) -> str | None:
    """A function's own text, or that of the method behind a callable object; `None` if Python has none."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return source_text(function.func)
    if not inspect.isroutine(function):
        function = getattr(function, "forward", type(function).__call__)
    try:
        if getattr(function, "__name__", "") != "<lambda>":
            return inspect.getsource(function)
        # `getsource` would give the whole line, with the other arguments of the call that the lambda stands in.
        lines, first = inspect.findsource(function)[0], function.__code__.co_firstlineno
        nodes = ast.walk(ast.parse("".join(lines)))
        return "\n".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Lambda) and node.lineno == first)
    except (OSError, TypeError, SyntaxError):
        return None


def _global_names(code: CodeType) -> list[str]:
    inner = [name for own in code.co_consts if isinstance(own, CodeType) for name in _global_names(own)]
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"] + inner
