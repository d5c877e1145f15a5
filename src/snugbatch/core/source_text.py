"""Noticing that a user's function was edited."""

import ast
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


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
