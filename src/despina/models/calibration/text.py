"""The tokens to calibrate on and those to measure on: from the user's text, or sampled by the model itself."""

from __future__ import annotations

import datetime
import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from despina.core.errors import DespinaWarning
from despina.models.calibration import stepping
from despina.models.calibration.streaming import Streamed
from despina.models.errors import ModelError

# Sampling takes a pass through the weights for each position, so it makes many short sequences.
_SAMPLED_LENGTH = 256
_SAMPLED_TO_MEASURE = 8
_WINDOW = 1024
_MOST_TO_MEASURE = 4096
# One window in this many is held out.
_SHARES = 8
_FEWEST_TOKENS = 256
# One sampled sequence in this many is a conversation, if the model has a chat template.
_CHAT_EVERY = 4
# Some templates tell the model the date, which must not change the checkpoint.
_DATE = datetime.date(2026, 12, 31)


class Text(NamedTuple):
    """Token ids, as [sequences, length]. No sequence is in both."""

    calibration: torch.Tensor
    held_out: torch.Tensor


def from_documents(documents: Sequence[str], folder: Path, config: Any, tokens: int) -> Text:
    """Up to `tokens` to calibrate on, in windows that are spread evenly over the documents."""
    if (tokenizer := _tokenizer(folder)) is None:
        raise ModelError(f"{folder} has no tokenizer to read the text with; add one, or give no text")
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(list(documents), add_special_tokens=False, verbose=False)["input_ids"] if documents else []
    ids = torch.tensor([token for document in encoded for token in (*document, *separator)], dtype=torch.int64)
    if len(ids) < _FEWEST_TOKENS:
        raise ModelError(
            f"the text has {len(ids)} tokens, and calibration needs {_FEWEST_TOKENS} or more; "
            "give more, or none for the model to sample its own"
        )
    start = _start(tokenizer)
    length = min(_longest(config, _WINDOW) - len(start), len(ids) // _SHARES, tokens or _WINDOW)
    windows = ids[: len(ids) // length * length].view(-1, length)
    windows = torch.cat([windows.new_tensor(start).expand(len(windows), -1), windows], 1)
    to_measure = min(len(windows) // _SHARES, _MOST_TO_MEASURE // length)
    is_held_out = torch.zeros(len(windows), dtype=torch.bool)
    is_held_out[_spread(len(windows), to_measure)] = True
    rest = windows[~is_held_out]
    return Text(rest[_spread(len(rest), min(len(rest), tokens // length))], windows[is_held_out])


def _spread(total: int, count: int) -> list[int]:
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def sampled(streamed: Streamed, tokens: int, room: int, progress: Callable[[int, int], None]) -> Text:
    """Draws from the model's own distribution, the same way each time.

    Each sequence opens with a random token, which sets it on a subject or a language of its own. Up to `room` bytes of
    weights stay in memory, and as many sequences are drawn at once as that much KV cache holds.
    """
    model = streamed.model
    length = _longest(model.config, _SAMPLED_LENGTH)
    count = _SAMPLED_TO_MEASURE + -(-tokens // length)
    openings, banned = _openings(_tokenizer(streamed.match.files.folder), model.config, count)
    forced = torch.tensor([(opening + [-1] * length)[:length] for opening in openings])
    draws = torch.rand(forced.shape, generator=torch.Generator().manual_seed(0))
    at_once = max(_SAMPLED_TO_MEASURE, room // (length * _cached_elements(model.config) * streamed.dtype.itemsize))
    batches = torch.arange(count).tensor_split(-(-count // at_once))
    steps, drawn = itertools.count(1), torch.empty_like(forced)
    # Text goes on after an end of sequence, as it does in pretraining.
    model.generation_config = transformers.GenerationConfig(max_length=length, pad_token_id=0, use_cache=True)
    with streamed.keeping(room), stepping.heads_folded(model), stepping.cache_allocated_once(model, length):
        for rows in batches:
            chooser = _Chooser(forced[rows], draws[rows], banned, lambda: progress(next(steps), len(batches) * length))
            first = forced[rows, :1].to(streamed.device)
            drawn[rows] = model.generate(first, attention_mask=torch.ones_like(first), logits_processor=[chooser]).cpu()
    return Text(drawn[_SAMPLED_TO_MEASURE:], drawn[:_SAMPLED_TO_MEASURE])


def _cached_elements(config: Any) -> int:
    """Roughly, for one token."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * config.hidden_size * shared // heads)


class _Chooser(transformers.LogitsProcessor):
    """Leaves greedy decoding one choice: the rest of a sequence's opening, and then a draw at temperature 1."""

    def __init__(
        self, forced: torch.Tensor, draws: torch.Tensor, banned: list[int], advance: Callable[[], None]
    ) -> None:
        self.forced, self.draws, self.banned, self.advance = forced, draws, banned, advance

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        position = input_ids.shape[1]
        scores[:, self.banned] = -torch.inf
        cumulative = scores.softmax(-1).cumsum_(-1)
        if not cumulative[:, -1].isfinite().all():
            raise FloatingPointError("its logits are not finite")
        forced, draws = (each[:, position, None].to(scores.device) for each in (self.forced, self.draws))
        drawn = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        self.advance()
        return scores.zero_().scatter_(1, torch.where(forced < 0, drawn, forced), 1.0)


def _openings(tokenizer: Any, config: Any, count: int) -> tuple[list[list[int]], list[int]]:
    """The first tokens of each sequence, and the tokens that stand for pictures or sound, which text must not hold."""
    size = config.get_text_config().vocab_size
    kinds = [f"{medium}_token_id" for medium in ("image", "video", "audio")]
    banned = [token for kind in kinds if isinstance(token := getattr(config, kind, None), int) and token < size]
    special = {*banned, *(tokenizer.all_special_ids if tokenizer else ())}
    ordinary = [token for token in range(min(size, len(tokenizer)) if tokenizer else size) if token not in special]
    choices = torch.randint(len(ordinary), (count,), generator=torch.Generator().manual_seed(1)).tolist()
    start = _start(tokenizer) if tokenizer else []
    chat = _users_turn(tokenizer) or start
    return [[*(start if row % _CHAT_EVERY else chat), ordinary[each]] for row, each in enumerate(choices)], banned


def _start(tokenizer: Any) -> list[int]:
    """The token that this tokenizer puts before any text, if there is one."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def _users_turn(tokenizer: Any) -> list[int]:
    """A conversation up to where the user's words begin, unless that would be much of a sequence."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    mark = "\N{OBJECT REPLACEMENT CHARACTER}"
    try:
        conversation = [{"role": "user", "content": mark}]
        rendered = tokenizer.apply_chat_template(conversation, tokenize=False, strftime_now=_DATE.strftime)
    except Exception:
        # A template is a program of the checkpoint's, and may insist on a system message, a picture or documents.
        return []
    ids: list[int] = tokenizer(rendered.partition(mark)[0], add_special_tokens=False)["input_ids"]
    return ids if len(ids) < _SAMPLED_LENGTH // 2 else []


def _tokenizer(folder: Path) -> Any:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        warnings.warn(f"transformers cannot load the tokenizer in {folder}: {error}", DespinaWarning, stacklevel=1)
        return None


def _longest(config: Any, wanted: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or wanted
    return min(wanted, limit) if limit > 0 else wanted
