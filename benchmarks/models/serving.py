"""Output tokens/s of `despina serve` over HTTP, beside vLLM's where that is installed, on one random checkpoint.

python -m benchmarks.models.serving [MODEL] [--kv-cache fp8] [--stream] [--tiny]
"""

import argparse
import contextlib
import importlib.util
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import random_checkpoints, vllm_peer
from despina.core.workers import Worker


class Load(NamedTuple):
    """Each batch of requests arrives at once."""

    batches: tuple[int, ...] = (1, 16, 64)
    prompt_tokens: int = 1000
    answer_tokens: int = 200
    context: int = 2048
    cache_tokens: int = 81920


TINY_LOAD = Load((1, 3), 20, 4, 32, 256)


class Despina:
    name = "despina serve"

    def __init__(self, folder, load, kv_cache="model", stream=False):
        self.folder, self.stream = folder, stream
        sizes = f"--context {load.context} --cache-tokens {load.cache_tokens} --max-requests {max(load.batches)}"
        command = [sys.executable, "-m", "despina", "serve", folder, "--port", "0", "--kv-cache", kv_cache]
        self.process = subprocess.Popen([*command, *sizes.split()], stdout=subprocess.PIPE, text=True)
        if not (url := re.search(r"http://\S+/v1", self.process.stdout.readline())):
            raise RuntimeError("the server did not start")
        self.url = f"{url[0]}/completions"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def _ask(self, prompt, tokens):
        body = {"model": self.folder, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with self.opener.open(request) as response:
            reply = response.read().decode()
        assert int(re.findall(r'"completion_tokens": ?(\d+)', reply)[-1]) == tokens

    def seconds(self, prompts, tokens):
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(self._ask, prompts, [tokens] * len(prompts)))
        return time.perf_counter() - began

    def close(self):
        self.process.terminate()
        self.process.wait()


class Vllm:
    def __init__(self, folder, load, kv_cache="model", variables=None):
        config, is_fp8 = json.loads(Path(folder, "config.json").read_text()), kv_cache == "fp8"
        values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        sizes = load.context, load.batches, load.cache_tokens * values * (1 if is_fp8 else 2)
        self.worker = Worker(vllm_peer.VARIABLES | (variables or {}))
        self.name = f"vLLM {self.worker.call(f'{vllm_peer.__name__}:start', folder, *sizes, is_fp8)}"

    def seconds(self, prompts, tokens):
        seconds, answers = self.worker.call(f"{vllm_peer.__name__}:answer", prompts, tokens)
        assert [len(answer) for answer in answers] == [tokens] * len(prompts)
        return seconds

    def close(self):
        self.worker.stop()


def tokens_per_second(engine, load, vocabulary, runs=2, seed=0):
    """For each batch size, of each run. No prompt comes twice, so no prefix is found in a cache."""
    source, rates = random.Random(seed), {batch: [] for batch in load.batches}
    for batch in load.batches * runs:
        prompts = [source.choices(range(2, vocabulary), k=load.prompt_tokens) for _ in range(batch)]
        rates[batch].append(batch * load.answer_tokens / engine.seconds(prompts, load.answer_tokens))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=random_checkpoints.CONFIGS, default="llama-3.1-8b")
    parser.add_argument("--kv-cache", choices=["model", "fp8"], default="model")
    parser.add_argument("--stream", action="store_true", help="have Despina send each token as it comes")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, which needs no GPU")
    arguments = parser.parse_args()

    load, changes = (TINY_LOAD, random_checkpoints.TINY) if arguments.tiny else (Load(), {})
    starters = [lambda folder: Despina(folder, load, arguments.kv_cache, arguments.stream)]
    if importlib.util.find_spec("vllm") and not arguments.tiny:
        starters.append(lambda folder: Vllm(folder, load, arguments.kv_cache))
    with tempfile.TemporaryDirectory() as folder:
        config = random_checkpoints.write(Path(folder), arguments.model, **changes)
        for start in starters:
            began = time.perf_counter()
            with contextlib.closing(start(folder)) as engine:
                print(f"{engine.name}: ready in {time.perf_counter() - began:.0f} s", flush=True)
                for batch, rates in tokens_per_second(engine, load, config["vocab_size"]).items():
                    print(f"  {batch:3} requests: {' and '.join(f'{rate:,.0f}' for rate in rates)} tokens/s")


if __name__ == "__main__":
    main()
