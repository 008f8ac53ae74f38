"""`despina generate`."""

from typing import Annotated

import typer

from despina.cli.modelling import Activations, Device, KvCache, Model, Weights, failing_plainly, progress_bar


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", show_default=False)],
    weights: Weights = None,
    activations: Activations = "auto",
    kv_cache: KvCache = "auto",
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token each time.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Draw among this many tokens. 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw among the likeliest tokens that have this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes the draws repeat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    show_report: Annotated[bool, typer.Option("--report", help="List what was replaced and what was left.")] = False,
    device: Device = None,
) -> None:
    """Stream a model's answer to standard output, and its speed to standard error."""
    with failing_plainly():
        from despina.models import Request, Sampling, load, report, text
        from despina.models.checkpoints.files import folder_of
        from despina.models.engine.precision import check_choices
        from despina.models.reports import size_text
        from despina.models.weights import check_format

        check_format(weights)
        check_choices(**(precision := {"activations": activations, "kv_cache": kv_cache}))
        (sampling := Sampling(temperature, top_k, top_p)).check()
        tokenizer = text.tokenizer_of(folder := folder_of(model))
        tokens = text.prompt_tokens(tokenizer, prompt, raw)
        with progress_bar("Loading", transient=True) as progress:
            loaded = load(folder, weights, device=device, progress=progress)
        if show_report:
            typer.echo(report(loaded), err=True)
        request = Request(tokens, max_tokens, sampling, seed)
        answer = text.answer(loaded, tokenizer, request, lambda piece: typer.echo(piece, nl=False), **precision)
    typer.echo()
    speed = f" at {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
    size = size_text(report(loaded).bytes_after)
    typer.echo(f"{len(answer.tokens)} tokens{speed}, from {size} of weights, on {answer.method}", err=True)
