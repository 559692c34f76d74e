"""Tokens as people read them: " Zürich" for byte-level "ĠZÃ¼rich", and " Mary" for SentencePiece's "▁Mary"."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

_BROKEN = "\ufffd"  # what a decoder gives for part of a character
_LONGEST_RUN = 16


class TokenText:
    """WordPiece's tokens are readable as they are, and keep their "##"."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        self._plain = type(getattr(self._backend, "model", None)).__name__ in ("WordPiece", "WordLevel")
        # Decoders drop the space at the start of a text, so tokens are decoded after a word.
        self._word = tokenizer.encode("a", add_special_tokens=False)
        self._known: dict[tuple[int, ...], str] = {}

    def of_vocabulary(self, size: int) -> tuple[str, ...]:
        """SentencePiece's spare byte tokens keep names such as "<0x4D>", where another token has their text."""
        raw = [token or "" for token in self._tokenizer.convert_ids_to_tokens(list(range(size)))]
        if self._plain:
            return tuple(raw)
        texts = self._decoded([(index,) for index in range(size)])
        counts = Counter(texts)
        return tuple(
            token if counts[text] > 1 and re.fullmatch("<0x..>", token) else text
            for token, text in zip(raw, texts)
        )

    def of_sequence(self, ids: Sequence[int]) -> list[str]:
        if self._plain:
            return [token or "" for token in self._tokenizer.convert_ids_to_tokens(list(ids))]
        found: list[str] = []
        run: tuple[int, ...] = ()  # the tokens since the last that ended with a whole character
        given = 0
        for place, index in enumerate(ids):
            text = self._text(run := (*run, index))
            waits = text.endswith(_BROKEN) and place < len(ids) - 1 and len(run) < _LONGEST_RUN
            whole = text.rstrip(_BROKEN) if waits else text
            found.append(whole[given:])
            run, given = (run, max(given, len(whole))) if waits else ((), 0)
        return found

    def _text(self, run: tuple[int, ...]) -> str:
        if run not in self._known:
            (self._known[run],) = self._decoded([run])
        return self._known[run]

    def _decoded(self, runs: list[tuple[int, ...]]) -> list[str]:
        rows = [[*self._word, *run] for run in ((), *runs)]
        if self._backend is None:
            word, *texts = self._tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        else:
            word, *texts = (self._backend.decode(row, skip_special_tokens=False) for row in rows)
        return [text.removeprefix(word) for text in texts]
