"""Output tokens a second of vLLM's offline engine, as it comes or with the plugin, on Llama-3.1-8B's shape.

    python benchmarks/models/vllm_throughput.py int4
    python benchmarks/models/vllm_throughput.py int4 --plugin

The weights are random. `int4` has groups of 128, which vLLM gives to Machete or Marlin. `fp8` has a scale for each row
of a weight and for each token. Every request has the same lengths, and all of them arrive at once.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")

REQUESTS = (1, 16, 64)
TOKENS_IN, TOKENS_OUT = 512, 128
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
SCHEMES = {
    "int4": {
        "format": "pack-quantized",
        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True},
    },
    "fp8": {
        "format": "float-quantized",
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
        "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "symmetric": True, "dynamic": True},
    },
}


def start(options):
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Given the class, vLLM starts no process to inspect it.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    scheme = SCHEMES[options.weights]
    groups = {"all": scheme | {"targets": ["Linear"]}}
    settings = {"quant_method": "compressed-tensors", "format": scheme["format"], "config_groups": groups}
    compilation = {"cudagraph_capture_sizes": list(REQUESTS)}
    if options.no_compile:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    # Keys and values, in two bytes, with a page to spare for each request.
    per_token = 2 * 2 * LLAMA["num_hidden_layers"] * LLAMA["num_key_value_heads"] * 128
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA | {"quantization_config": settings | {"ignore": ["lm_head"]}}
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            quantization=f"despina_{options.weights}" if options.plugin else None,
            attention_backend=options.attention_backend,
            compilation_config=compilation,
            max_model_len=1024,
            max_num_seqs=max(REQUESTS),
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=per_token * max(REQUESTS) * (TOKENS_IN + TOKENS_OUT + 16),
            gpu_memory_utilization=0.1,
            enable_prefix_caching=False,
        )


def seconds(llm, requests, tokens):
    from vllm import SamplingParams

    source = random.Random(0)
    prompts = [{"prompt_token_ids": source.choices(range(128000), k=TOKENS_IN)} for _ in range(requests)]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    took = time.perf_counter() - began
    assert [len(result.outputs[0].token_ids) for result in results] == [tokens] * requests
    return took


def warm_up(llm):
    """Long enough for every step of the prompts to come as it will in the timing."""
    for requests in REQUESTS:
        seconds(llm, requests, 8)


def measure(llm, repeats):
    for requests in REQUESTS:
        best = min(seconds(llm, requests, TOKENS_OUT) for _ in range(repeats))
        print(f"{requests} requests: {requests * TOKENS_OUT / best:,.0f} tokens/s", flush=True)


def parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", choices=SCHEMES)
    parser.add_argument("--plugin", action="store_true", help="run the linear layers on Despina")
    parser.add_argument("--attention-backend", help="DESPINA, or in vLLM 0.26 CUSTOM, for Despina's")
    parser.add_argument("--no-compile", action="store_true", help="use CUDA graphs without torch.compile")
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many runs counts")
    return parser


if __name__ == "__main__":
    arguments = parser().parse_args()
    engine = start(arguments)
    warm_up(engine)
    measure(engine, arguments.repeats)
