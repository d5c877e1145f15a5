"""Lists the public interface, one line for each thing that a program may rely on.

After adding to it, run `python -m tests.public_interface` to pin the additions.
"""

import dataclasses
import inspect
from functools import cached_property
from pathlib import Path

import typer

import snugbatch as sb
from snugbatch.cli.main import app
from snugbatch.planning.strategies import Strategy

PINNED = Path(__file__).parent / "fixtures/public_interface.txt"


def parameters(name, function):
    lines = [f"{name}()"]
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for place, parameter in enumerate(given):
        if parameter.name.startswith("_"):
            continue
        star = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        position = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        lines.append(f"{name}({position}{star}{parameter.name}{default})")
    return lines


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("snugbatch.")]
    lines = parameters(name, cls.__init__) if any("__init__" in vars(base) for base in ours) else [name]
    lines += [f"{name}.{field.name}" for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    if issubclass(cls, Strategy):  # Its options are public, and its methods are not.
        return lines
    for member in {member for base in ours for member in vars(base)}:
        value = inspect.getattr_static(cls, member)
        if member.startswith("_"):
            continue
        is_method = not isinstance(value, property | cached_property) and inspect.isroutine(getattr(cls, member))
        lines += parameters(f"{name}.{member}", getattr(cls, member)) if is_method else [f"{name}.{member}"]
    return [line for line in lines if "._" not in line]


def flags(name, command):
    lines = [name]
    for place, parameter in enumerate(command.params):
        if parameter.param_type_name == "argument":
            lines.append(f"{name} {place}: {parameter.name}{'' if parameter.required else '?'}")
        else:
            default = " required" if parameter.required else f"={parameter.default!r}"
            lines += [f"{name} {flag}{default}" for flag in [*parameter.opts, *parameter.secondary_opts]]
    for word, inner in getattr(command, "commands", {}).items():
        lines += flags(f"{name} {word}", inner)
    return lines


def public_interface():
    from snugbatch.integrations import lightning, torch, transformers
    from snugbatch.planning.stats import Stats

    things = {f"sb.{name}": getattr(sb, name) for name in sb.__all__ if name != "fields"} | {"Plan.stats": Stats}
    for module in (sb.fields, lightning, torch, transformers):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    lines = flags("snugbatch", typer.main.get_command(app))
    for name, thing in things.items():
        lines += members(name, thing) if inspect.isclass(thing) else parameters(name, thing)
    return sorted(set(lines))


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_interface()) + "\n", "utf-8")
