"""One answer to one prompt, as its tokens become text."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from despina.models import engine
from despina.models.detokenizing import Detokenizer, Scanner, Spelling
from despina.models.serving.prompts import Plan
from despina.models.serving.replies import Parts


class Scored(NamedTuple):
    """`offset` is where the token's text starts, counted from the prompt's. A prompt's first token has no logprobs."""

    token: int
    offset: int
    logprobs: engine.Logprobs | None


@dataclasses.dataclass
class Delta(Parts):
    """What a choice has gained. `finish` is OpenAI's `finish_reason`."""

    scored: list[Scored] = dataclasses.field(default_factory=list)
    finish: str | None = None


class Choice:
    """`prompt` is the text of the prompt, if the client gave one. With `echo` the answer starts with the prompt."""

    def __init__(
        self, index: int, plan: Plan, spelling: Spelling, stops: list[str], prompt: str | None, echo: bool
    ) -> None:
        self.index, self._job, self._spelling, self._prompt = index, plan.jobs[index], spelling, prompt
        self._echoes, self._style = echo, plan.style
        self._reader = plan.style.reader() if plan.style else None
        self._text = Detokenizer(spelling, plan.shown, at_start=plan.style is not None)
        self._stops = Scanner(stops) if stops else None
        self._offset = len(prompt or "")
        self._delta = Delta()
        self.tokens = self.cached_tokens = 0
        self.is_finished = self._has_called = False

    def add(self, output: engine.Output) -> None:
        if self._echoes:
            self._echo(output.prompt_logprobs)
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        text, finish = "", output.finish
        if output.token is not None:
            self.tokens += 1
            # A chat's end mark has no entry. A completion's has, since lm-eval drops the last entry unseen.
            if output.logprobs and not (finish == "stop" and self._reader):
                self._delta.scored.append(Scored(output.token, self._offset, output.logprobs))
            if finish != "stop":
                text = self._text.add(output.token)
                self._offset += len(text)
        self._add_text(text + self._text.finish() if finish else text, finish)

    def take(self) -> Delta:
        """What has been added since the last time."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _add_text(self, text: str, finish: str | None) -> None:
        delta = self._delta
        if self._reader and self._style:
            parts = self._reader.read(text, last=finish is not None)
            text = parts.content
            delta.reasoning += parts.reasoning
            delta.calls += parts.calls if self._style.wanted.several_calls else parts.calls[:1]
            self._has_called = self._has_called or bool(parts.calls)
        if self._stops:
            text, after = self._stops.add(text)
            finish = finish if after is None else "stop"
            text += self._stops.held if finish else ""
        delta.content += text
        if finish:
            self.is_finished = True
            delta.finish = "tool_calls" if finish == "stop" and self._has_called else finish

    def _shown_in_prompt(self) -> set[int]:
        """The special tokens that the client's text spells out, which offsets must count."""
        special = self._spelling.special.intersection(self._job.prompt)
        return {token for token in special if self._spelling.of(token).strip() in (self._prompt or "").encode()}

    def _echo(self, logprobs: list[engine.Logprobs] | None) -> None:
        """The answer then goes on from the prompt's last byte, which may lie inside a character."""
        pieces, offset = [], 0
        self._echoes, self._text = False, Detokenizer(self._spelling, self._shown_in_prompt())
        for place, token in enumerate(self._job.prompt):
            if self._job.prompt_logprobs is not None:
                self._delta.scored.append(Scored(token, offset, logprobs[place - 1] if place and logprobs else None))
            pieces.append(self._text.add(token))
            offset += len(pieces[-1])
        self._delta.content = "".join(pieces) if self._prompt is None else self._prompt
        self._offset, self._text.shown = len(self._delta.content), ()
