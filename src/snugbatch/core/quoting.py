"""Keeping a user's text as text, in a terminal, on a page and in a command."""

import os
import re
import shlex

# Control characters other than tab and line feed, those that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    r"""`text` with anything that a terminal would act on written out, as in `\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def shell_command(*words: object) -> str:
    """One printable line that a shell reads back as these words, whatever they hold."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: object) -> str:
    text = str(word)
    if isinstance(word, os.PathLike) and text.startswith("-"):  # It would be taken for a flag.
        text = f"./{text}"
    if text.isprintable():
        return shlex.quote(text)
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"$'{''.join(spelled)}'"
