"""What the commands on models share: their options, their progress bar and how they fail."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from despina.core.errors import DespinaError

FORMATS_HELP = "fp8, fp8_block, mxfp8, mxfp4, nvfp4 or int4"

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.", show_default=False)
]
Weights = Annotated[
    str | None, typer.Option(metavar="FORMAT", help=f"Quantise the weights as they are loaded: {FORMATS_HELP}.")
]
Activations = Annotated[
    str,
    typer.Option(help="The inputs of quantised layers: fp8, model for its own dtype, or auto as the checkpoint asks."),
]
KvCache = Annotated[
    str, typer.Option(help="The KV cache: fp8, model for its own dtype, or auto as the checkpoint asks.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. The default is the GPU, if there is one.")]


@contextlib.contextmanager
def failing_plainly() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        typer.echo(f"despina: this command needs {error.name}: pip install 'despina[models]'", err=True)
        raise typer.Exit(2) from None
    except (DespinaError, OSError, MemoryError) as error:
        typer.echo(f"despina: {error}", err=True)
        raise typer.Exit(2) from None


class _Stopped(BaseException):
    """Like `KeyboardInterrupt`, it passes the handlers that are meant for errors."""


@contextlib.contextmanager
def stopping_cleanly(outcome: str) -> Iterator[None]:
    """Turns a signal to end into an exception, so that the work can tidy up, and then into one line."""

    def stop(number: int, _: object) -> None:
        # A second signal must not cut the tidying short.
        for each in handlers:
            signal.signal(each, signal.SIG_IGN)
        raise _Stopped(signal.Signals(number))

    endings = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # `nohup` has its command ignore SIGHUP.
    handlers = {each: handler for each in endings if (handler := signal.getsignal(each)) != signal.SIG_IGN}
    try:
        for each in handlers:
            signal.signal(each, stop)
        yield
    except _Stopped as stopped:
        (cause,) = stopped.args
        typer.echo(f"despina: stopped by {cause.name}; {outcome}", err=True)
        raise typer.Exit(128 + cause) from None
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


@contextlib.contextmanager
def progress_bar(doing: str, transient: bool = False) -> Iterator[Callable[[int, int], None]]:
    """On standard error. It appears with the first report, so after any download and its own bars."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=transient, disable=transient and not console.is_terminal)
    task = bar.add_task(doing)

    def advance(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield advance
    except BaseException:
        # The error's line is then all that remains.
        bar.live.transient = True
        raise
    finally:
        if bar.live.is_started:
            bar.live.stop()
