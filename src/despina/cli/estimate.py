"""`despina estimate`: its options and its files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from despina.core.errors import DespinaError

# A report that is piped or logged is not folded to fit a terminal.
_UNFOLDED_WIDTH = 120


def _figure(unit: str, text: str) -> Any:
    return typer.Option(metavar=unit, help=text, show_default=False, rich_help_panel="Your own GPU's figures")


def _setting(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def estimate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            show_default=False,
            help="A config.json, a folder, a hub name, or a preset: llama-3.1-8b, llama-3.3-70b, llama-3.1-405b, "
            "gpt-oss-20b, gpt-oss-120b, qwen3-30b-a3b, deepseek-r1.",
        ),
    ],
    gpu: Annotated[
        str | None,
        _setting(
            "NAME",
            "a100, rtx-3090, rtx-4090, l40s, h100, h200, b200, b300, rtx-5090, rtx-pro-6000, rtx-pro-6000-server, "
            "gb10, local or custom. The default is local, or h100 where there is no card.",
        ),
    ] = None,
    precision: Annotated[
        str | None,
        _setting(
            "FORMAT",
            "Of the weights: bf16, fp16, fp8, fp8_block, mxfp8, int8, q8_0, nvfp4, nvfp4_a16, mxfp4, int4, int4_g64 or "
            "int4_g32. The default is the checkpoint's own.",
        ),
    ] = None,
    kv_precision: Annotated[
        str | None,
        _setting(
            "FORMAT",
            "Of the KV cache: bf16, fp16, fp8, q8_0 or nvfp4. The default is the checkpoint's own, or else fp8 beside "
            "fp8 and nvfp4 weights and bf16 beside others.",
        ),
    ] = None,
    other_precision: Annotated[
        str, _setting("FORMAT", "Of what --precision leaves: the embedding, the head, routers, gpt-oss's attention.")
    ] = "bf16",
    tp: Annotated[int, _setting("N", "GPUs that share the model, by tensor parallelism.")] = 1,
    batch: Annotated[str, _setting("N|max", "Requests at once; max fills the memory.")] = "1",
    input_len: Annotated[str, _setting("TOKENS", "Each request's prompt, such as 4000 or 128k (131,072).")] = "1000",
    output_len: Annotated[str, _setting("TOKENS", "Each request's answer.")] = "1000",
    link: Annotated[str | None, _setting("nvlink|pcie", "What joins the GPUs; NVLink where they have it.")] = None,
    all_reduce: Annotated[str, _setting("auto|ring|tree", "The algorithm; auto takes the faster.")] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the report.")] = False,
    html: Annotated[Path | None, _setting("FILE", "Write an interactive page too, which opens on this setup.")] = None,
    vram: Annotated[float | None, _figure("GIB", "Memory.")] = None,
    bandwidth: Annotated[float | None, _figure("GB/S", "Peak memory bandwidth.")] = None,
    tflops: Annotated[float | None, _figure("TFLOP/S", "Peak dense BF16 rate.")] = None,
    fp8_tflops: Annotated[float | None, _figure("TFLOP/S", "Peak dense FP8 rate, if it has one.")] = None,
    fp4_tflops: Annotated[float | None, _figure("TFLOP/S", "Peak dense FP4 rate, if it has one.")] = None,
    link_bandwidth: Annotated[float | None, _figure("GB/S", "Between GPUs, counting both directions.")] = None,
) -> None:
    """Say whether a model fits on a GPU, and how fast a well-tuned engine would serve it. This needs no GPU."""
    from rich.console import Console

    from despina import estimate as estimator
    from despina.estimate.report import print_estimate

    try:
        card = estimator.custom_gpu(
            gpu,
            vram=vram,
            bandwidth=bandwidth,
            tflops=tflops,
            fp8_tflops=fp8_tflops,
            fp4_tflops=fp4_tflops,
            link=link,
            link_bandwidth=link_bandwidth,
        )
        result = estimator.estimate(
            model,
            gpu=card,
            precision=precision,
            kv_precision=kv_precision,
            other_precision=other_precision,
            tp=tp,
            batch=batch,
            input_len=input_len,
            output_len=output_len,
            all_reduce=all_reduce,
        )
        if html:
            _write(html, estimator.to_html(result))
    except DespinaError as error:
        typer.echo(f"despina: {error}", err=True)
        raise typer.Exit(2) from None

    if json:
        print(estimator.to_json(result))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = _UNFOLDED_WIDTH
        print_estimate(result, console)
    if html:
        typer.echo(f"\nWrote {html}", err=True)


def _write(path: Path, page: str) -> None:
    if path.suffix.lower() == ".json" or path.name.startswith("--"):
        raise DespinaError(f"--html is followed by the page to write, such as estimate.html, and not by {path}.")
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise DespinaError(f"cannot write {path}: {error.strerror}.") from None
