"""Sends `despina serve` many mixed requests, of which a fifth disconnect, and watches its memory and its pages.

    python -m benchmarks.models.soak [--requests 10000]

The model is tiny and random, and its cache so small that sequences are pre-empted. The exit status is 1 if an answer
was wrong, a page is still held at the end, or memory grew after the first fifth of the run.
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|end|>{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.name or message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["s", "m"]}, "hot": {"type": "boolean"}},
    "required": ["size", "hot"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("tea", "coffee")]
CONTEXT = 256
ALLOWED_GROWTH_MB = 16


def byte_tokenizer(template=TEMPLATE):
    """Each byte is a token, so a random model writes many characters that are cut or malformed."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(["<|turn|>", "<call>", "</call>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def write_model(folder):
    """As in real models, the vocabulary is padded beyond the tokenizer's."""
    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=264, max_position_embeddings=512, initializer_range=0.2, **sizes, **ends
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


class Server:
    def __init__(self, process, key):
        self.process, self.key = process, key
        self.port = int(re.search(r":(\d+)/v1", process.stdout.readline())[1])

    def send(self, path, body=None):
        """A connection on which the request has been sent. `body` is an object, or bytes."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"authorization": f"Bearer {self.key}"})
        return connection

    def ask(self, path, body=None):
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        totals = collections.Counter()
        for family in text_string_to_metric_families(self.ask("/metrics")[1]):
            for sample in family.samples:
                totals[sample.name.removeprefix("despina_")] += sample.value
        return totals

    def settled(self, seconds=30):
        """The metrics, once the engine has dropped what was cancelled."""
        deadline = time.monotonic() + seconds
        while True:
            now = self.metrics()
            is_idle = now["cache_free_pages"] == now["cache_pages"] and not now["waiting_sequences"]
            if is_idle or time.monotonic() > deadline:
                return now
            time.sleep(0.05)

    def megabytes(self):
        main = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in [main, *main.children()]) / 2**20


@contextlib.contextmanager
def serving(folder, *options, key="the-key", **popen):
    command = [sys.executable, "-m", "despina", "serve", folder, "--port", "0", "--api-key", key, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield Server(process, key)
            process.send_signal(signal.SIGTERM)
            process.wait(60)
        finally:
            process.kill()


def mixed_request(draw):
    """A path, a body, and the status that it must get."""
    # Some prompts share a start, for the prefix cache.
    text = draw.choice(["", "Once upon a time, and long ago, in a land far away, "]) + draw.randbytes(30).hex()
    text = text[: draw.randint(1, len(text))]
    body = {"max_tokens": draw.randint(1, 16), "stream": draw.random() < 0.5, "temperature": draw.choice([0, 1])}
    chat = {"messages": [{"role": "user", "content": text}]}
    schema = {"type": "json_schema", "json_schema": {"name": "drink", "schema": SCHEMA}}
    kinds = [
        (chat, 200),
        (chat | {"n": 3, "seed": draw.getrandbits(40), "top_p": 0.9, "min_p": 0.05}, 200),
        (chat | {"logprobs": True, "top_logprobs": 3, "presence_penalty": 1, "logit_bias": {"40": 3}}, 200),
        (chat | {"stop": list("aeiou"), "stream_options": {"include_usage": True}}, 200),
        (chat | {"response_format": schema, "max_tokens": 30}, 200),
        (chat | {"tools": TOOLS, "tool_choice": draw.choice(["auto", "required"])}, 200),
        (chat | {"temperature": -1}, 400),
        ({"prompt": text}, 200),
        ({"prompt": [text, text[::-1]], "ignore_eos": True}, 200),
        ({"prompt": list(text.encode()), "echo": True, "logprobs": 1, "max_tokens": draw.randint(0, 1)}, 200),
        ({"prompt": text * CONTEXT}, 400),
    ]
    fields, status = draw.choice(kinds)
    return "/v1/completions" if "prompt" in fields else "/v1/chat/completions", body | fields, status


def one_request(server, seed):
    """Says what happened."""
    draw = random.Random(seed)
    path, body, wanted = mixed_request(draw)
    if draw.random() < 0.2:
        with contextlib.closing(server.send(path, body | {"max_tokens": CONTEXT})) as connection:
            if body["stream"] and draw.random() < 0.5:
                connection.getresponse().read(1)
            time.sleep(draw.choice([0, 0.002, 0.05]))
        return "disconnected"
    status, text = server.ask(path, body)
    is_whole = text.endswith("data: [DONE]\n\n") if body["stream"] and status == 200 else bool(json.loads(text))
    if status != wanted or not is_whole or (status == 200 and '{"error":' in text):
        return f"wrong: request {seed} got {status}, {text[-200:]}"
    return "answered" if status == 200 else "refused"


def run(server, seeds, clients=32):
    with ThreadPoolExecutor(clients) as pool:
        return collections.Counter(pool.map(lambda seed: one_request(server, seed), seeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    share, outcomes, sizes = options.requests // 10, collections.Counter(), []
    flags = ["--device", options.device, "--context", str(CONTEXT), "--max-requests", "32", "--cache-tokens", "2048"]
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        with serving(folder, *flags) as server:
            for start in range(0, 10 * share, share):
                outcomes += run(server, range(start, start + share))
                now = server.settled()
                sizes.append(server.megabytes())
                pages = f"{now['cache_free_pages']:.0f} of {now['cache_pages']:.0f} pages free"
                print(f"{start + share:6} requests: {sizes[-1]:.1f} MB, {pages}", flush=True)
    print(dict(outcomes), f"{now['preemptions_total']:.0f} pre-emptions")
    is_wrong = any(outcome.startswith("wrong") for outcome in outcomes)
    return is_wrong or now["cache_free_pages"] != now["cache_pages"] or sizes[-1] - sizes[1] > ALLOWED_GROWTH_MB


if __name__ == "__main__":
    sys.exit(main())
