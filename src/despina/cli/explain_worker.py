"""The entry point of the processes that `despina explain` starts."""

from despina.cli import program
from despina.explain.findings import TargetFindings
from despina.explain.worker import Request, serve


def explain(request: Request) -> TargetFindings:
    return serve(request, program.run)
