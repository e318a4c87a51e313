"""A model's tokens, and which of them a grammar allows next.

A grammar is text in llguidance's variant of Lark. The sampler and the learner each work out the allowed tokens from
it, so a turn stores its grammar and no masks. A grammar names the tokens that end a reply, so its masks do not depend
on which token an engine takes for the end of a text.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from tokenizers import Tokenizer

CACHED_GRAMMARS = 64

# A mask has one bit for each token, lowest bit first, which is set if the token is allowed.
Mask = bytes


class Vocabulary:
    """Each part is loaded when it is first needed, so a run with no grammar and no stop string pays nothing."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self._file))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _trie(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        # llguidance wants an end token, and would guess id 0, which is often an ordinary character.
        special = [id for id, token in self._tokenizer.get_added_tokens_decoder().items() if token.special]
        return LLTokenizer(self._tokenizer.to_str(), eos_token=min(special))

    @cached_property
    def tags(self) -> dict[str, int]:
        """The ids of tokens such as `<tool_call>`, which a grammar has to name, since no text in it matches them."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: id for id, token in added.items() if self._trie.is_special_token(id)}

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def matcher(self, grammar: str) -> "LLMatcher":
        """Return a new matcher for the start of a reply. Raises `ValueError` if the grammar cannot be compiled."""
        return self._compiled(grammar).deep_copy()

    def masks(self, grammar: str, ids: Sequence[int]) -> list[Mask]:
        """Return the tokens that were allowed at each position of a reply's `ids`."""
        matcher = self.matcher(grammar)
        masks = []
        for token in ids:
            mask = bytearray(matcher.compute_bitmask())
            # An engine with another version of llguidance may allow another split of forced text. That then shows
            # in the gap between the sampler and the learner, and not as an infinite loss.
            mask[token // 8] |= 1 << token % 8
            masks.append(bytes(mask))
            matcher.consume_token(token)
        return masks

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


@lru_cache(4)
def vocabulary_of(folder: Path) -> Vocabulary:
    """Return the model's vocabulary. The gateway, the sampler and the learner share it if they are in one process."""
    return Vocabulary(folder)
