"""`snugbatch build`: a command for each kind of data, made from the signature and the docstring of its `build`."""

import inspect
import re
from collections.abc import Iterator
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperGroup

import snugbatch
from snugbatch.cli.built import print_built
from snugbatch.cli.options import Json, Out

_KINDS = ("tokens", "preferences", "pairs", "lines", "images", "records")
_DESCRIBED = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


class _Kinds(TyperGroup):
    """Makes a command only when it is asked for, since a kind is slow to import."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_KINDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return _command(cmd_name) if cmd_name in _KINDS else None


app = typer.Typer(cls=_Kinds, help="Turn files into a store.", no_args_is_help=True, rich_markup_mode=None)


def _command(kind: str) -> Any:
    from snugbatch.cli.flag_values import FLAGS, Flag

    build = getattr(snugbatch, kind.capitalize()).build
    helps = {name: " ".join(text.split()) for name, text in _DESCRIBED.findall(build.__doc__)}
    # By the name of a flag: the option of `build` that it sets, and how.
    flags = {
        flag.name or option.name: (option, flag)
        for option in inspect.signature(build).parameters.values()
        for flag in FLAGS.get(f"{kind} {option.name}", FLAGS.get(option.name, [Flag()]))
    }

    def run(*, context: typer.Context, as_json: bool, **given: Any) -> None:
        options: dict[str, Any] = {}
        for name, (option, flag) in flags.items():
            if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT":  # Then --like may decide.
                options |= {option.name: None} if option.kind is not Parameter.KEYWORD_ONLY else {}
            elif option.name in options:
                raise ValueError(f"give {_spelt(option.name)} or {_spelt(name)}, not both")
            else:
                options[option.name] = flag.parse(given[name])
        print_built(build(**options), as_json=as_json)

    def parameters() -> Iterator[Parameter]:
        for name, (option, flag) in flags.items():
            text = flag.help or helps.get(option.name, "")
            annotation = Out if name == "out" else _annotation(name, option, flag, text)
            default = None if option.default is Parameter.empty and NoneType in get_args(flag.type) else option.default
            yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        yield Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
        yield Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)

    run.__signature__ = inspect.Signature(list(parameters()))  # type: ignore[attr-defined]
    run.__annotations__ = {}
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(kind, help=build.__doc__.partition("\n\nArgs:")[0].replace("`", ""))(run)
    return typer.main.get_command(single)


def _annotation(name: str, option: Parameter, flag: Any, text: str) -> Any:
    """What Typer needs to know of an argument or a flag."""
    text = re.sub(r"^\w", lambda first: first[0].upper(), text).replace("`", "")
    if option.kind is not Parameter.KEYWORD_ONLY:
        return Annotated[flag.type or str, typer.Argument(metavar=flag.metavar, help=text, show_default=False)]
    types = {*get_args(option.annotation), option.annotation}
    if flag.type is None and types & {bool} and types <= {bool, NoneType, bool | None}:
        spelt = _spelt(name) if option.default is False else f"{_spelt(name)}/{_spelt(f'no_{name}')}"
        return Annotated[bool | None, typer.Option(spelt, help=text, show_default=bool(option.default))]
    is_number = flag.type is None and types <= {int, NoneType, int | None}
    choices = [word for own in types if get_origin(own) is Literal for word in get_args(own) if word]
    metavar = flag.metavar or "|".join(choices) or ("N" if is_number else name.rpartition("_")[2].upper())
    return Annotated[flag.type or (int if is_number else str) | None, typer.Option(metavar=metavar, help=text)]


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")
