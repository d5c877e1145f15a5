"""The stages of a tokenizer.json around its model: the normalizer, the pre-tokenizer and the decoder."""

from typing import Any, NamedTuple, TypeVar

from snugbatch.bpe.formats.checks import FeatureError, MalformedError, checked_pattern
from snugbatch.bpe.model import SPACE_MARK, Rewrite, Rewriting, Unit
from snugbatch.bpe.splitting.patterns import AT_SPACES, DIGITS_THEN_GPT2, SPLITS, UNSPLIT
from snugbatch.core.problems import quote

T = TypeVar("T")

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}
_NFC, _PREPEND = {"type": "NFC"}, {"type": "Prepend", "prepend": SPACE_MARK}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_UNMARK_SPACES = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_PREFIXES: dict[Any, Any] = {"always": "missing", "first": "first", "never": None}


class Stages(NamedTuple):
    pattern: str
    unit: Unit
    rewriting: Rewriting | None


def read_stages(document: dict[str, Any]) -> Stages:
    normalizer = _normalizer(steps_of(document, "normalizer", "normalizers"))
    steps = steps_of(document, "pre_tokenizer", "pretokenizers")
    if normalizer.spaces:  # Gemma's splits at spaces, of which none is left.
        steps = [
            step
            for step in steps
            if (step["type"], step.get("pattern")) != ("Split", {"String": " "}) or step.get("invert")
        ]
        if steps and steps[0]["type"] != "Metaspace":
            raise FeatureError(f"the pre_tokenizer {_kinds(steps)} after spaces are replaced")
    pattern, unit, pre_tokenizer = _pre_tokenizer(steps)
    strips = _decoder_strips(steps_of(document, "decoder", "decoders"), normalizer.spaces or pre_tokenizer.spaces)
    if normalizer == pre_tokenizer == Rewrite():
        return Stages(pattern, unit, None)
    saved = {stage: document.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")}
    return Stages(pattern, unit, Rewriting(normalizer, pre_tokenizer, strips, saved))


def _normalizer(steps: list[dict[str, Any]]) -> Rewrite:
    replaces = _MARK_SPACES in steps
    if any(step not in (_NFC, _MARK_SPACES, _PREPEND) for step in steps) or steps.count(_PREPEND) > replaces:
        raise FeatureError(f"the normalizer {_kinds(steps)}")
    return Rewrite(nfc=_NFC in steps, spaces=replaces, prefix="always" if _PREPEND in steps else None)


def _pre_tokenizer(steps: list[dict[str, Any]]) -> tuple[str, Unit, Rewrite]:
    if len(steps) == 1 and _is_usual_metaspace(steps[0]):
        pattern = AT_SPACES if field_of(steps[0], "split", bool, True, "pre_tokenizer") else UNSPLIT
        return pattern, "char", Rewrite(spaces=True, prefix=_prefix_of(steps[0]))
    unit: Unit = "byte" if steps and steps[-1]["type"] == "ByteLevel" else "char"
    cutters, rewrite = steps[:-1] if unit == "byte" else steps, Rewrite()
    if unit == "byte" and field_of(steps[-1], "add_prefix_space", bool, place="pre_tokenizer"):
        if cutters:
            raise FeatureError("the pre_tokenizer option add_prefix_space after a split")
        rewrite = Rewrite(prefix="missing")
    if unit == "byte" and field_of(steps[-1], "use_regex", bool, True, "pre_tokenizer"):
        if not cutters:
            return SPLITS["gpt2"], unit, rewrite
        if cutters == [{"type": "Digits", "individual_digits": True}]:
            return DIGITS_THEN_GPT2, unit, rewrite
    elif not cutters:
        return UNSPLIT, unit, rewrite
    elif len(cutters) == 1 and cutters[0]["type"] == "Split":
        return _pattern(cutters[0]), unit, rewrite
    raise FeatureError(f"the pre_tokenizer {_kinds(steps)}")


def _decoder_strips(steps: list[dict[str, Any]], marks_spaces: bool) -> bool:
    """Whether decoding drops a space at the start."""
    strips = False
    for step in steps:
        if marks_spaces and (step in (_UNMARK_SPACES, _STRIP) or _is_usual_metaspace(step)):
            strips |= step == _STRIP or (step["type"] == "Metaspace" and _prefix_of(step) is not None)
        elif step["type"] not in ("ByteLevel", "ByteFallback", "Fuse"):
            raise FeatureError(f"the decoder {quote(step['type'])}")
    return strips


def _is_usual_metaspace(step: dict[str, Any]) -> bool:
    return step["type"] == "Metaspace" and step.get("replacement") == SPACE_MARK


def _prefix_of(metaspace: dict[str, Any]) -> Any:
    scheme = field_of(metaspace, "prepend_scheme", str, "always", "Metaspace")
    if scheme not in _PREFIXES:
        raise FeatureError(f"the prepend_scheme {quote(scheme)}")
    return None if metaspace.get("add_prefix_space") is False else _PREFIXES[scheme]


def _pattern(step: dict[str, Any]) -> str:
    behavior, inverted = step.get("behavior"), field_of(step, "invert", bool, False, "pre_tokenizer")
    # Accepted patterns match all text, so removing what they do not match removes nothing.
    if behavior != "Isolated" and (behavior, inverted) != ("Removed", True):
        raise FeatureError(f"the pre_tokenizer 'Split' with the behavior {quote(behavior)}")
    pattern = field_of(step, "pattern", dict, place="pre_tokenizer")
    if "Regex" not in pattern:
        raise FeatureError(f"the pre_tokenizer 'Split' at {quote(pattern)}")
    return checked_pattern(field_of(pattern, "Regex", str, place="pre_tokenizer.pattern"))


def field_of(owner: Any, key: str, kind: type[T], default: T | None = None, place: str = "") -> T:
    if not isinstance(owner, dict):
        raise MalformedError(f"{place} must be an object, not {quote(owner)}")
    value = default if owner.get(key) is None else owner[key]
    if type(value) is not kind:
        raise MalformedError(f"{place}{'.' if place else ''}{key} must be {_KINDS[kind]}, not {quote(value)}")
    return value


def steps_of(owner: dict[str, Any], key: str, list_key: str) -> list[dict[str, Any]]:
    """The steps of a stage, with sequences flattened."""
    if owner.get(key) is None:
        return []
    if field_of(owner[key], "type", str, place=key) != "Sequence":
        return [owner[key]]
    inner = field_of(owner[key], list_key, list, place=key)
    return [step for part in inner for step in steps_of({key: part}, key, list_key)]


def _kinds(steps: list[dict[str, Any]]) -> str:
    return " then ".join(quote(step["type"]) for step in steps[:8])
