"""The steps of calibrating a checkpoint: finding text, observing the model on it, and measuring the result."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from despina.models.calibration import observation, text
from despina.models.calibration.streaming import Streamed
from despina.models.checkpoints.matching import Match
from despina.models.errors import ModelError
from despina.models.slots import Slot

# By default each matrix sees this many tokens for each of its inputs, within these limits.
_TOKENS_FOR_EACH_INPUT = 4
_TOKENS = 1 << 14, 1 << 16
# While the model samples, its weights may take this much memory, and its KV cache as much again.
_ROOM_ON_THE_CPU = 4 << 30
_SHARE_OF_A_GPU = 0.4


class CannotRun(ModelError):
    """The original model failed on the text."""


@dataclasses.dataclass
class Procedure:
    """It takes over the model of `match`, so the groups are chosen first."""

    match: Match
    groups: Sequence[Sequence[Slot]]
    device: torch.device

    def __post_init__(self) -> None:
        self._original = Streamed(self.match, self.device)

    def usual_tokens(self) -> int:
        routes = getattr(self.match.model.config.get_text_config(), "num_experts_per_tok", None) or 1
        shapes = [group[0].get().shape for group in self.groups]
        inputs = max(shape[-1] * (shape[0] // routes if len(shape) > 2 else 1) for shape in shapes)
        return min(max(_TOKENS_FOR_EACH_INPUT * inputs, _TOKENS[0]), _TOKENS[1])

    def text(self, documents: Sequence[str] | None, tokens: int, progress: Callable[[int, int], None]) -> text.Text:
        if documents is not None:
            return text.from_documents(documents, self.match.files.folder, self.match.model.config, tokens)
        is_gpu = self.device.type == "cuda"
        room = int(_SHARE_OF_A_GPU * torch.cuda.mem_get_info(self.device)[0]) if is_gpu else _ROOM_ON_THE_CPU
        with self._running():
            return text.sampled(self._original, tokens, room, progress)

    def observe(
        self,
        tokens: torch.Tensor,
        solve: Callable[[observation.Problem], None] | None,
        advance: Callable[[], None],
        with_cache: bool = False,
    ) -> observation.Ranges:
        with self._running():
            return observation.observe(self._original, self.groups, tokens, solve, advance, with_cache)

    def divergence(self, folder: Path, tokens: torch.Tensor) -> float:
        """The mean KL divergence of the next token's distribution from the original's, in nats.

        The other model is read back from its files, so this also checks what was written.
        """
        with self._running():
            quantized = Streamed(Match(folder, whole=True), self.device)
            inputs = {"input_ids": tokens.to(self.device), "use_cache": False}
            original, other = (each.model(**inputs).logits.flatten(0, 1) for each in (self._original, quantized))
            total = 0.0
            for wanted, got in zip(original.split(256), other.split(256)):
                p, q = wanted.float().log_softmax(-1), got.float().log_softmax(-1)
                total += float((p.exp() * (p - q)).where(p > -torch.inf, 0).sum())
        return max(total / len(original), 0.0)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except ModelError:
            raise
        except torch.OutOfMemoryError as error:
            raise CannotRun(f"{self.device} ran out of memory; give fewer `--tokens`, or `--device cpu`") from error
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            kind = type(self.match.model).__name__
            raise CannotRun(f"this {kind} does not run on text alone: {error}") from error
