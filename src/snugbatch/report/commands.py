"""A plan's settings, written as the Python or the command that makes it again."""

from dataclasses import fields
from typing import Any

from snugbatch.core.quoting import shell_command
from snugbatch.datasets.epochs import draws_sizes
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.stored import StoredDataset
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy

_PLAN_DEFAULTS = {"world_size": 1, "accumulation": 1, "seed": 0, "epoch": 0, "shuffle": True}


def plan_options(plan: Plan) -> dict[str, Any]:
    """The keywords of `snugbatch.plan` that differ from their defaults."""
    return {name: getattr(plan, name) for name, default in _PLAN_DEFAULTS.items() if getattr(plan, name) != default}


def strategy_options(strategy: Strategy) -> dict[str, Any]:
    """The options that differ from their defaults. The cap of a lone column is given as a number."""
    options = {
        field.name: value for field in fields(strategy) if (value := getattr(strategy, field.name)) != field.default
    }
    for name in options.keys() & {"budget", "max_length"}:
        if isinstance(options[name], tuple) and len(options[name]) == 1:
            options[name] = options[name][0]
    return options


def as_python(strategy: Strategy) -> str:
    return f"{strategy.name}({', '.join(_keywords(strategy_options(strategy)))})"


def as_call(strategy: Strategy, options: dict[str, Any]) -> str:
    return f"sb.plan({', '.join(['data', f'sb.{as_python(strategy)}', *_keywords(options)])})"


def as_command(data: object, strategy: Strategy, options: dict[str, Any]) -> str | None:
    """`None` for data that the command line cannot open, such as a subset or bare sizes."""
    parts = data.parts if isinstance(data, Mix) and data._selection is None else (data,)
    stores = [part for part in parts if isinstance(part, StoredDataset) and _is_as_stored(part)]
    roots = {getattr(store, "root", None) for store in stores}
    moved = any(str(getattr(store, "root", "") or "") not in ("", store._store.sources.root) for store in stores)
    if len(stores) < len(parts) or (moved and len(roots) > 1):
        return None
    flags = {**strategy_options(strategy), **options, "root": roots.pop() if moved else None}
    if isinstance(data, Mix):
        flags |= {"weights": data.weights, "by": None if data.by == "size" else data.by, "total": data.total}
    words = [word for name, value in flags.items() if value is not None for word in _flag_words(name, value)]
    return shell_command("snugbatch", "plan", *(store.path for store in stores), *words)


def flag_of(option: str) -> str:
    return "--pack" if option == "capacity" else "--" + option.replace("_", "-")


def _is_as_stored(data: StoredDataset) -> bool:
    return data._selection is None and not draws_sizes(data)


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]


def _flag_words(option: str, value: Any) -> list[object]:
    if isinstance(value, bool):
        return [flag_of(option if value else f"no_{option}")]
    if option == "shapes":
        value = [f"{width}x{height}" for width, height in value]
    return [flag_of(option), ",".join(map(str, value)).lower() if isinstance(value, list | tuple) else value]
