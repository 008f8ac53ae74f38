"""Text that is made a token at a time is what the tokenizer makes of all the tokens."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from despina.models.detokenizing import Detokenizer, Scanner, Spelling

TEXT = "Two  spaces,\n\tna\u00efve \u65e5\u672c\u8a9e \U0001f468\u200d\U0001f469\u200d\U0001f467 and \ufffd itself."


def sentencepiece():
    """Llama 2's kind: a space is a sign, one is put before the text, and unknown characters are spelled in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581Twospace", "\u2581T", "\u2581s"]
    merges = [("\u2581", "T"), ("\u2581", "s")]
    vocabulary = {name: token for token, name in enumerate(dict.fromkeys(names))}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def pieces(tokenizer, tokens, **options):
    text = Detokenizer(Spelling(tokenizer), **options)
    return [*map(text.add, tokens), text.finish()]


@pytest.fixture(scope="module")
def byte_level(smollm):
    return transformers.AutoTokenizer.from_pretrained(smollm)


def test_characters_that_span_tokens_come_whole(byte_level):
    for tokenizer in byte_level, sentencepiece():
        tokens = tokenizer(TEXT).input_ids
        assert "".join(got := pieces(tokenizer, tokens)) == TEXT and "" in got[:-1]
        assert "".join(pieces(tokenizer, [*tokens, tokenizer.eos_token_id, len(tokenizer) + 5])) == TEXT


def test_random_tokens_give_the_tokenizers_own_text(byte_level):
    draw = random.Random(0)
    tokens = [draw.randrange(draw.choice([300, len(byte_level)])) for _ in range(3000)]
    assert "".join(pieces(byte_level, tokens)) == byte_level.decode(tokens, skip_special_tokens=True)


def test_a_continuation_keeps_its_first_space():
    tokenizer = sentencepiece()
    assert "".join(pieces(tokenizer, tokenizer("space").input_ids, at_start=False)) == " space"
    words = Tokenizer(models.WordLevel({"one": 0, "two": 1}, "one"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    assert ["".join(pieces(words, [1, 0], at_start=each)) for each in (True, False)] == ["two one", " two one"]


def test_a_scanner_finds_a_string_across_pieces_and_holds_only_what_may_start_one():
    draw = random.Random(0)
    for _ in range(200):
        strings = ["".join(draw.choices("ab", k=draw.randint(2, 5))) for _ in range(2)]
        scanner, text, released, after = Scanner(strings), "", "", None
        while after is None:
            text += (piece := "".join(draw.choices("abc", k=draw.randint(0, 3))))
            before, after = scanner.add(piece)
            released += before
            starts = [start for start in range(len(text) + 1) if any(s.startswith(text[start:]) for s in strings)]
            found = [text.find(each) for each in strings if each in text]
            assert released == text[: min(found or starts)] and (after is not None) == bool(found)
