"""Lists the public interface, one line for each thing that a program may rely on.

That is each name and flag that the README, the docs or the examples show. A callable's options all count, since the
docs leave them to `help`. After documenting more, run `python -m tests.public_interface` to pin it.
"""

import dataclasses
import inspect
import re
from functools import cached_property
from pathlib import Path

import typer

import snugbatch as sb
from snugbatch.cli.main import app

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests/fixtures/public_interface.txt"


def shown_in_docs():
    """A function that tells whether any page or example matches a pattern."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"), ROOT / "examples/README.md"]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    return lambda pattern: re.search(pattern, text) is not None


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each for each in named if each.name not in ("self", "cls") and not each.name.startswith("_")]


def call(name, function):
    """A required positional parameter is pinned by its place, and any other by its name and default."""
    yield f"{name}()"
    for place, parameter in enumerate(named_parameters(function)):
        is_required = parameter.default is parameter.empty
        option = parameter.name if is_required else f"{parameter.name}={parameter.default!r}"
        if parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}({option})"
        else:
            yield f"{name}({place})" if is_required else f"{name}({place}: {option})"


def members(name, cls, is_shown):
    yield name
    is_kind = hasattr(cls, "build")
    is_called = is_kind or cls is sb.Field or not name.startswith(("sb.", "Plan.")) or is_shown(rf"\b{cls.__name__}\(")
    if is_called:
        yield from call(name, cls.__init__)
    if issubclass(cls, sb.Field) and cls is not sb.Field:  # The docs show only the methods of the base class.
        return

    makers = [cls.__init__, cls.build] if is_kind else [cls.__init__]
    options = {parameter.name for maker in makers for parameter in named_parameters(maker)}
    own = {member for base in cls.__mro__ if base.__module__.startswith("snugbatch.") for member in vars(base)}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    is_strategy = cls in (sb.Packed, sb.Padded, sb.AspectBuckets)
    for member in set() if is_strategy else own | fields:
        is_property = isinstance(inspect.getattr_static(cls, member, None), property | cached_property)
        is_method = not is_property and inspect.isroutine(getattr(cls, member, None))
        mentions = [rf"\.{member}\b", rf"`sb\.{cls.__name__}\((\w+, )*{member}(, \w+)*\)`"]
        # Alone in backticks, the name of an option means the option.
        if is_method or member not in options or not is_called:
            mentions.append(rf"`{member}[`(]")
        if member.startswith("_") or not any(map(is_shown, mentions)):
            continue
        yield f"{name}.{member}"
        if is_method:
            yield from call(f"{name}.{member}", getattr(cls, member))


def flags(name, command, is_shown):
    yield name
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{name} {place}{'' if each.required else '?'}" for place, each in enumerate(arguments))
    for option in command.params:
        if option not in arguments:
            yield from (f"{name} {flag}" for flag in [*option.opts, *option.secondary_opts] if is_shown(rf"{flag}\b"))
    for word in command.list_commands(None) if hasattr(command, "commands") else ():
        inner = command.get_command(None, word)
        yield from flags(f"{name} {word}", inner, is_shown)


def public_interface(is_shown):
    from snugbatch.integrations import lightning, torch, transformers

    things = {f"sb.{name}": getattr(sb, name) for name in sb.__all__ if name != "fields"}
    things["Plan.stats"] = type(sb.plan([1], sb.Padded(1)).stats)
    for module in (sb.fields, lightning, torch, transformers):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    lines = set(flags("snugbatch", typer.main.get_command(app), is_shown))
    for name, thing in things.items():
        if is_shown(rf"\b{name.rpartition('.')[2]}\b"):
            lines.update(members(name, thing, is_shown) if inspect.isclass(thing) else call(name, thing))
    return sorted(lines)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_interface(shown_in_docs())) + "\n", "utf-8")
