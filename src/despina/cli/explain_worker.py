"""The entry point of the processes that `despina explain` starts."""

import sys

from despina.cli import program
from despina.explain.worker import serve

if __name__ == "__main__":
    serve(sys.argv[1], program.run)
