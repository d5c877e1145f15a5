"""The options of every build. This is their one list: the kinds' signatures and the commands follow from it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from snugbatch.core.problems import quote
from snugbatch.core.remote_files import RemoteInputs
from snugbatch.core.types import StrPath

if TYPE_CHECKING:
    from snugbatch.inputs.edits import Edits
    from snugbatch.inputs.sources import Reading
    from snugbatch.inputs.splits import SplitChoice

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """Args:
    like: another store of this kind, or its path. It gives the tokenizer, template, vocabulary, sizes and fields.
    split: which of a folder's files to read: "train", "validation", "test", any that is there, or "all".
    keep: further fields of the records to store: their names, or a mapping from names to `fields`.
    convert: a function from a record to a record, a list of them, or `None` to drop it. It runs in the workers.
    rename: then, from the records' keys to ours. A dot goes into an object, or through a list.
    ignore: then, the keys to leave out as harmless.
    root: where the records' paths start; by default at the folder of each input.
    storage_options: what fsspec needs for the inputs that are URLs, such as credentials.
    encoding: of text that is neither UTF-8 nor UTF-16.
    shard_bytes: about how much input goes into one shard.
    skip_bad: go on without the bad records.
    overwrite: replace a store that was made from other input or options, keeping the shards that still fit.
    jobs: how many tasks run at once; by default one for each core.
    engine: "local", or "ray" for a cluster that is running.
    """

    like: Any = None
    split: str = "train"
    keep: Mapping[str, Any] | Iterable[str] | None = None
    convert: Callable[[Any], Any] | None = None
    rename: Mapping[str, str] | None = None
    ignore: Iterable[str] | None = None
    root: StrPath | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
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
        own["keys"] = [*own.get("keys", ()), *self.edits.rename]
        own |= {"edits": self.edits, "splits": self.splits, "remote": self.remote}
        return Reading(encoding, shard_bytes, root=self.root, skip=out, **own)

    @cached_property
    def remote(self) -> RemoteInputs:
        return RemoteInputs(self.storage_options or {})

    @cached_property
    def splits(self) -> "SplitChoice":
        from snugbatch.inputs.splits import SplitChoice

        if not isinstance(self.split, str):
            raise TypeError(f"split must be a name such as 'validation', not {quote(self.split)}")
        return SplitChoice(self.split)

    @cached_property
    def edits(self) -> "Edits":
        from snugbatch.inputs.edits import Edits

        rename = self.rename or {}
        ignore = [self.ignore] if isinstance(self.ignore, str) else list(self.ignore or ())
        if not (self.convert is None or callable(self.convert)):
            raise TypeError(f"convert must be a function of a record, not {quote(self.convert)}")
        if not isinstance(rename, Mapping):
            raise TypeError(f"rename must map keys to keys, as in {{'body': 'text'}}, not {quote(rename)}")
        if wrong := [key for key in (*rename, *rename.values(), *ignore) if not isinstance(key, str)]:
            raise TypeError(f"rename and ignore take the names of keys, not {quote(wrong[0])}")
        return Edits(self.convert, dict(sorted(rename.items())), tuple(sorted(set(ignore))))

    def stored(self) -> dict[str, Any]:
        """As JSON, those that shape a store."""
        from snugbatch.core.functions import digest_function

        reading, edits = self.reading(""), self.edits
        convert = edits.convert and digest_function(edits.convert)
        given = {"convert": convert, "rename": edits.rename, "ignore": list(edits.ignore)}
        given = {name: value for name, value in given.items() if value}
        return {"encoding": reading.encoding, "shard_bytes": reading.shard_bytes, **given}


def takes_build_options(build: F) -> F:
    """Send a kind's `build` through `call_build`, and show its `**options` in its signature and under its `Args:`."""
    own, shared = inspect.signature(build), inspect.signature(BuildOptions)
    named = [parameter for parameter in own.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    signature = own.replace(parameters=[*named, *shared.parameters.values()])

    @wraps(build)
    def call(cls: Any, *inputs: Any, **options: Any) -> Any:
        from snugbatch.building.calls import call_build

        given = signature.bind_partial(cls, *inputs, **options).arguments
        return call_build(build, given.pop("cls"), given) if "out" in given else build(cls, *inputs, **options)

    call.__signature__ = signature  # type: ignore[attr-defined]
    described = (f"    {line}" for line in inspect.cleandoc(BuildOptions.__doc__ or "").splitlines()[1:])
    call.__doc__ = "\n".join([inspect.cleandoc(build.__doc__ or ""), *described])
    return cast(F, call)
