"""From tokens to text as they come, where a character or a stop string may span several."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Collection, Sequence
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
# SentencePiece has a token for each byte, for the characters that it does not know.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling:
    """The bytes that each token adds to a text. A token beyond the tokenizer's, which pads a vocabulary, has none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = {token for token, each in tokenizer.added_tokens_decoder.items() if each.special}
        self.special = frozenset({*added, *tokenizer.all_special_ids})
        # Decoders treat the ends of a text differently, so a token is decoded between two copies of a plain one.
        vocabulary = tokenizer.get_vocab()
        self._count = max(vocabulary.values()) + 1
        plain = (token for name, token in vocabulary.items() if name.isascii() and name.isalnum())
        self._anchor = min(set(plain) - self.special, default=0)
        self._head = self._decode(self._anchor)
        self._tail = self._decode(self._anchor, self._anchor).removeprefix(self._head)
        self._known: dict[int, bytes] = {}

    def of(self, token: int) -> bytes:
        if (spelled := self._known.get(token)) is None:
            spelled = self._known[token] = self._spell(token)
        return spelled

    def at_start(self, token: int) -> bytes:
        """SentencePiece puts a space before a text, which is no part of it."""
        spelled = self.of(token)
        return spelled[1:] if spelled.startswith(b" ") and self._decode(token).encode() == spelled[1:] else spelled

    def _decode(self, *tokens: int) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def _spell(self, token: int) -> bytes:
        if token >= self._count:
            return b""
        text = self._decode(self._anchor, token, self._anchor).removeprefix(self._head).removesuffix(self._tail)
        if "\ufffd" in text:
            # The token is part of a character, and only its name tells which bytes.
            name = self._tokenizer.convert_ids_to_tokens(token)
            if single := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(single[1])
            with contextlib.suppress(KeyError):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()


class Detokenizer:
    """Gives only whole characters. Special tokens give no text, apart from those in `shown`."""

    def __init__(self, spelling: Spelling, shown: Collection[int] = (), at_start: bool = True) -> None:
        self._spelling, self.shown, self._at_start = spelling, shown, at_start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        if token in self._spelling.special and token not in self.shown:
            return ""
        spelled = self._spelling.at_start(token) if self._at_start else self._spelling.of(token)
        self._at_start = False
        return self._utf8.decode(spelled)

    def finish(self) -> str:
        """U+FFFD, if the text ends inside a character."""
        return self._utf8.decode(b"", final=True)


class Scanner:
    """Finds the first of some strings in a text that comes in pieces. `held` is the end, which may start one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.held = strings, ""

    def add(self, piece: str) -> tuple[str, str | None]:
        """The text that is now known to lie before the string, and that which follows it if it has been found."""
        text, self.held = self.held + piece, ""
        if found := [(start, start + len(each)) for each in self._strings if (start := text.find(each)) >= 0]:
            start, end = min(found)
            return text[:start], text[end:]
        start = min((_partial_start(text, each) for each in self._strings), default=len(text))
        self.held = text[start:]
        return text[:start], None


def _partial_start(text: str, string: str) -> int:
    """Where the longest end of `text` begins that is a start of `string`."""
    start = text.find(string[0], max(0, len(text) - len(string)))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
