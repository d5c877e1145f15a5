"""The options of every build. This is their one list: the kinds' signatures and the commands follow from it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from snugbatch.core.types import StrPath

if TYPE_CHECKING:
    from snugbatch.inputs.sources import Reading

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """Args:
    keep: further fields of the records to store: their names, or a mapping from names to `fields`.
    root: where the records' paths start; by default at the folder of each input.
    encoding: of text that is neither UTF-8 nor UTF-16.
    shard_bytes: about how much input goes into one shard.
    skip_bad: go on without the bad records.
    overwrite: replace a store that was made from other input or options, keeping the shards that still fit.
    jobs: how many tasks run at once; by default one for each core.
    engine: "local", or "ray" for a cluster that is running.
    """

    keep: Mapping[str, Any] | Iterable[str] | None = None
    root: StrPath | None = None
    encoding: str | None = None
    shard_bytes: int = 16 << 20
    skip_bad: bool = False
    overwrite: bool = False
    jobs: int | None = None
    engine: Literal["local", "ray"] = "local"

    def reading(self, out: StrPath, **own: Any) -> "Reading":
        """How the input of a build into `out` is read, with what its kind adds."""
        from snugbatch.core.checks import whole_number
        from snugbatch.inputs.sources import Reading
        from snugbatch.inputs.text import checked_encoding

        encoding, shard_bytes = checked_encoding(self.encoding), whole_number("shard_bytes", self.shard_bytes)
        return Reading(encoding, shard_bytes, root=self.root, skip=out, **own)

    def stored(self) -> dict[str, Any]:
        """As JSON, those that shape a store."""
        reading = self.reading("")
        return {"encoding": reading.encoding, "shard_bytes": reading.shard_bytes}


def takes_build_options(build: F) -> F:
    """Show a kind's `**options` as what they are, in its signature and at the end of the `Args:` of its docstring."""
    own, shared = inspect.signature(build), inspect.signature(BuildOptions)
    named = [parameter for parameter in own.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    build.__signature__ = own.replace(parameters=[*named, *shared.parameters.values()])  # type: ignore[attr-defined]
    described = (f"    {line}" for line in inspect.cleandoc(BuildOptions.__doc__ or "").splitlines()[1:])
    build.__doc__ = "\n".join([inspect.cleandoc(build.__doc__ or ""), *described])
    return build
