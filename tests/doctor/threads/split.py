"""The 60 searches that found the threads, and which 20 were held out. Run it to list them.

A search names a project and a situation, and never an error. Its case is the best-ranked thread that quotes an error,
establishes the cause, and repeats no earlier case's message. If there is none, the search is repeated with the
word "solved", and then with "workaround".
"""

import itertools
import random

PROJECTS = ("Triton", "vLLM", "TransformerEngine", "xFormers", "FlashAttention", "NCCL")
SITUATIONS = {
    "import": "error on import",
    "build": "error when installing or building",
    "start": "RuntimeError at initialization",
    "new-gpu": "error on a new GPU",
    "old-gpu": "error on an older GPU",
    "assertion": "AssertionError or failed check",
    "argument": "ValueError or TypeError",
    "crash": "crash during a run, error message",
    "container": "error in a Docker container or cluster",
    "upgrade": "error after upgrading",
}
_ORDER = random.Random(0).sample(list(itertools.product(PROJECTS, SITUATIONS)), 60)
SEARCHES = {f"{project.lower()}-{key}": f"{project} {SITUATIONS[key]}" for project, key in _ORDER}
HELD_OUT = list(SEARCHES)[40:]

if __name__ == "__main__":
    for name, query in SEARCHES.items():
        print("held out" if name in HELD_OUT else "studied ", name.ljust(28), query)
