"""How the 20 errors of fresh.txt were drawn. It was committed with the rules, before any of them was read.

Run it to list each project's searches of public issue threads, in order. None names an error. From each search the
first two results are taken, by rank, that meet all of these, until the project has its share:

- The excerpt quotes an error that the project raised, or that came of installing or calling it.
- The excerpt establishes the cause: someone explains it, or confirms a fix that shows it.
- The thread was not read while the rules were written, and the message is not that of another case in this folder.

Whether the doctor could know the cause plays no part. A log has the lines of the error that the excerpt quotes, with
paths and names changed, and no others.

The cause is *named* if a finding's title, or the one cause that its explanation gives, is the thread's, and its fix
leads to the thread's. A finding that is true and more general than that, or lists the cause among others, is *partial*.
"""

import random

SHARES = {
    "vLLM": 4,
    "Triton kernel triton-lang": 4,
    "NVIDIA TransformerEngine transformer_engine": 3,
    "xformers": 3,
    "flash_attn FlashAttention": 3,
    "NCCL": 3,
}
SITUATIONS = [
    "fails on import",
    "fails to build",
    "fails during training",
    "fails during inference",
    "fails on multiple GPUs",
    "fails on my GPU",
    "fails in Docker",
    "fails after an update",
    "fails with my model",
    "fails on Windows or WSL",
]

if __name__ == "__main__":
    generator = random.Random(1)
    for project, share in SHARES.items():
        for situation in generator.sample(SITUATIONS, len(SITUATIONS)):
            print(share, f"{project} {situation} with this error; this happens because, fixed by")
