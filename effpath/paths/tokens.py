"""A path's tokens as they read. Files may hold them in a vocabulary's spelling, such as "ĠZÃ¼rich" or "##ing"."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence

_PADDING = frozenset({"", "[PAD]", "<pad>", "<|pad|>"})
_SPECIAL = re.compile(r"\[(CLS|SEP)\]|</?s>|<(bos|eos|start_of_turn|end_of_turn)>|<\|[\w ]+\|>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + i: byte for i, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)}
"""Byte-level BPE spells each byte as a character: the printable ones as in Latin-1, the others from 256 on."""
_BYTE_LEVEL = re.compile("[ĠĊ]|[Â-ô][¡-¿Ģ-Ń]")


def is_special(token: str) -> bool:
    """Whether the tokenizer or a chat template put it there, as it does ``[CLS]``."""
    return bool(_SPECIAL.fullmatch(token.strip()))


def words(tokens: Sequence[str]) -> list[str]:
    """Each token as it reads in a text, with any space before it.

    Padding becomes empty. So do all but the last of the tokens that share one character.
    """
    text = "".join(tokens)
    byte_level = all(33 <= ord(each) < 256 + len(_BYTE_OF) for each in text) and _BYTE_LEVEL.search(text)
    spaced = byte_level or any(token.startswith(("▁", " ")) for token in tokens)
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def word(token: str) -> str:
        if token in _PADDING:
            return ""
        if not spaced:
            return token.removeprefix("##") if re.fullmatch(r"##.+|[.,;:!?)']", token) else f" {token}"
        if byte_level:
            token = decode(token.translate(_BYTE_OF).encode("latin-1"))
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            token = decode(bytes.fromhex(token[3:5]))
        return token.replace("▁", " ").replace("\n", "↵")

    found = list(map(word, tokens))
    return [
        each.lstrip() if before == "'" and len(each) <= 3 and not spaced else each
        for before, each in zip(["", *found], found)
    ]
