"""`despina quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from despina.cli.modelling import FORMATS_HELP, Device, Model, failing_plainly, progress_bar, stopping_cleanly


def quantize(
    model: Model,
    weights: Annotated[str, typer.Option(metavar="FORMAT", help=f"{FORMATS_HELP}.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.", show_default=False)],
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Layers to leave unquantised, such as down_proj or layers.0. May repeat."),
    ] = None,
    shard_size: Annotated[float, typer.Option(metavar="GB", min=1e-6, help="The most that one file holds.")] = 4.0,
    device: Device = None,
) -> None:
    """Write a model's weights in FP8, FP4 or INT4, as a compressed-tensors checkpoint."""
    with failing_plainly(), stopping_cleanly(f"{output} was not written"):
        from despina.models import quantize_checkpoint
        from despina.models.loading import usable_device
        from despina.models.reports import size_text

        options = {"device": usable_device(device), "keep": keep or (), "shard_bytes": int(shard_size * 1e9)}
        with progress_bar("Quantising") as progress:
            written = quantize_checkpoint(model, output, weights, progress=progress, **options)
    if written.left:
        left = f"{len(written.left)} layers that compressed-tensors or vLLM cannot hold in {weights}"
        typer.echo(f"Left unquantised: {left}, such as {written.left[0]}")
    if not written.opens_in_transformers:
        typer.echo(f"transformers cannot read this model's experts in {weights}, and will refuse this checkpoint")
    typer.echo(f"Wrote {output}: {size_text(written.bytes_before)} -> {size_text(written.bytes_after)}")
