"""Whether the ids of a run's loaders and its tokenizer stand for the same tokens."""

from typing import Any

from snugbatch.core.problems import quote
from snugbatch.fields.ids import EncoderIdentity
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream

_TOKENS_COMPARED = 500
# A tokenizer may hold a token twice, or have moved a few special ones.
_SHARE_THAT_MAY_DIFFER = 0.05


def check_same_vocabularies(train_loader: Loader | Stream, other: Loader | Stream, name: str) -> None:
    trained = _vocabularies(train_loader._datasets[0])
    for trait, vocabulary in _vocabularies(other._datasets[0]).items():
        if trait in trained and vocabulary != trained[trait]:
            raise ValueError(
                f"{name} has another {trait} than train_loader, so the same ids stand for other tokens; build its "
                "store with the same tokenizer, or with like= the training store, or split one store into both"
            )


def check_tokenizer(data: Any, tokenizer: Any) -> None:
    """Refuse a tokenizer of transformers that fits no field of the data. Two sides may each have their own."""
    identities = [one for one in _vocabularies(data).values() if isinstance(one, EncoderIdentity)]
    if not (identities and hasattr(tokenizer, "convert_ids_to_tokens")):
        return
    ids = range(0, len(tokenizer), max(len(tokenizer) // _TOKENS_COMPARED, 1))
    tokens = {token: number for token, number in zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True) if token}
    conflicts = [_conflict(identity.reader.encoder, tokens) for identity in identities]
    if all(conflicts):
        raise ValueError(
            f"the data was built with another tokenizer than processing_class: {conflicts[0]}; build the store with "
            "the model's tokenizer, and pass that one"
        )


def _conflict(encoder: Any, tokens: dict[str, int]) -> str | None:
    """An example, if the tokens that both know have other ids."""
    stored = {token: number for token in tokens if (number := encoder.token_id(token)) is not None}
    differing = [token for token, number in stored.items() if number != tokens[token]]
    if len(differing) <= _SHARE_THAT_MAY_DIFFER * len(stored):
        return None
    token = differing[-1]
    return f"{quote(token)} is {stored[token]} in the store, and {tokens[token]} there"


def _vocabularies(data: Any) -> dict[str, object]:
    """The traits that say what ids stand for. Bare ids have none."""
    traits = data._traits() if hasattr(data, "_traits") else {}
    return {
        name: trait
        for name, trait in traits.items()
        if (trait.reader.info["encoder"] if isinstance(trait, EncoderIdentity) else name == "alphabet" and trait)
    }
