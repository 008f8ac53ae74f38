"""How the threads were split into 40 to study and 20 to hold out. Run it to list the searches for the 20.

A search names a project and a situation, and never an error. Its case is the best-ranked thread about that project
that quotes an error, establishes the cause, and repeats the thread or the message of no other case. If there is none,
the next of ENDINGS is tried. The first ending filled 11 places, and the second none. For the other nine the project
was described at more length, as in "PyTorch multi-GPU training NCCL", and in two a search for the rest of a thread
led to another with the same error. The studied threads came from the other 40 searches, and from narrower ones.
"""

import itertools
import random

PROJECTS = {
    "triton": "triton-lang Triton GPU kernel",
    "vllm": "vLLM",
    "transformerengine": "NVIDIA transformer_engine",
    "xformers": "xformers memory_efficient_attention",
    "flashattention": "flash_attn",
    "nccl": "NCCL",
}
ENDINGS = (": the cause, and the fix that worked", ", solved")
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
SEARCHES = {f"{project}-{key}": f"{PROJECTS[project]} {SITUATIONS[key]}" for project, key in _ORDER}
HELD_OUT = list(SEARCHES)[40:]

if __name__ == "__main__":
    for name in HELD_OUT:
        print(name.ljust(28), SEARCHES[name] + ENDINGS[0])
