"""vLLM's offline engine, for a process of its own. It pays nothing for HTTP or for turning tokens into text."""

import time

VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # These two need nvcc. Neither takes part in greedy decoding with a scale for each channel.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_engines = []


def start(folder, context, batches, cache_bytes, fp8_cache):
    """It captures graphs only for the batch sizes that are timed, which shortens its start."""
    import vllm

    engine = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        disable_log_stats=True,
        max_model_len=context,
        max_num_seqs=max(batches),
        kv_cache_dtype="fp8" if fp8_cache else "auto",
        kv_cache_memory_bytes=cache_bytes,
        gpu_memory_utilization=0.1,
        compilation_config={"cudagraph_capture_sizes": list(batches)},
    )
    _engines.append(engine)
    return vllm.__version__


def answer(prompts, tokens):
    """The seconds that it takes, and the answers."""
    import vllm

    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    results = _engines[0].generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return time.perf_counter() - began, [list(result.outputs[0].token_ids) for result in results]
