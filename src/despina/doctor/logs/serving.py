"""Settings and models that vLLM refuses when it starts."""

from __future__ import annotations

from despina.doctor.findings import Fix, listed
from despina.doctor.logs.rules import Case, Cause, rule, rules_in

_MOST_GPUS = 16


@rule(
    "kv-cache-too-small",
    "vLLM",
    r"larger than the maximum number of tokens that can be stored in KV cache \((?P<tokens>\d+)\)",
    r"KV cache is needed, which is larger than the available KV cache memory",
)
def _kv_cache_too_small(case: Case) -> Cause:
    tokens = case("tokens") or case.log.value(r"estimated maximum model length is (\d+)") or "TOKENS"
    fixes = [
        Fix("Serve a shorter context", [f"vllm serve MODEL --max-model-len {tokens}"]),
        Fix("Or raise --gpu-memory-utilization, or add GPUs. See what fits", ["despina estimate MODEL --batch max"]),
    ]
    return Cause("Beside the weights, the KV cache has no room for one request of the full length", fixes)


@rule(
    "gpu-busy",
    "vLLM",
    r"Free memory on device (?:\S+ )?\((?P<free>[\d.]+)/(?P<total>[\d.]+) GiB\) on startup is less than desired",
)
def _memory_taken(case: Case) -> Cause:
    fixes = [
        Fix("Stop what else is using it, such as the workers of an earlier run", ["nvidia-smi"]),
        Fix("Or lower --gpu-memory-utilization, which is a share of all the memory and not of what is free"),
    ]
    return Cause(f"Only {case('free')} of the GPU's {case('total')} GiB are free, and vLLM asks for more", fixes)


@rule(
    "uneven-split",
    "vLLM",
    r"attention heads \((?P<heads>\d{1,4})\) must be divisible by tensor parallel size",
    r"must be divisible by (?:ep_size|tp_size|tensor parallel size)",
    r"caused by too large tensor parallel size",
    r"is not divisible by weight quantization block",
)
def _uneven_split(case: Case) -> Cause:
    heads = int(case("heads") or 0)
    sizes = [str(size) for size in range(1, _MOST_GPUS + 1) if heads % size == 0]
    fixes = [
        Fix(f"Set --tensor-parallel-size to {listed(sizes, 'or')}" if heads else "Lower --tensor-parallel-size"),
        Fix("To use the other GPUs too, split by layers with --pipeline-parallel-size"),
    ]
    return Cause("The model's heads, experts or blocks of weights do not divide among this many GPUs", fixes)


@rule(
    "model-unknown",
    "vLLM",
    r"has model type `(?P<name>[\w.-]+)` but (?P<transformers>Transformers) does not recognize",
    r"Model architectures \['(?P<name>\w+)'[^\]]{0,200}\] are not supported for now",
)
def _model_unknown(case: Case) -> Cause | None:
    # vLLM says the same of a model whose module failed to import.
    if case.log.search(r"Error in (?:inspecting|loading) model architecture"):
        return None
    layer = "transformers" if case("transformers") else "vLLM"
    fixes = [
        Fix("Upgrade it", [case.pip.install("--upgrade", layer.lower())]),
        Fix("A model that is newer than the last release needs the development version"),
    ]
    return Cause(f"This {layer} does not know the model `{case('name')}`", fixes, layer=layer)


@rule(
    "context-too-long",
    "vLLM",
    # Where the user has allowed it, vLLM prints the same words as a warning.
    r"[Ee]rror[:,] User-specified max_model_len \(\d+\) is greater than the derived max_model_len "
    r"\((?:\w+=)?(?P<most>\d+)",
)
def _context_too_long(case: Case) -> Cause:
    fixes = [
        Fix("Stay within it", [f"vllm serve MODEL --max-model-len {case('most')}"]),
        Fix("Or configure the RoPE scaling that the model's authors give for longer contexts"),
    ]
    return Cause(f"The context that was asked for is longer than the model's {case('most')} tokens", fixes)


@rule(
    "started-twice",
    "vLLM",
    r"(?:data|model) parallel group is already initialized",
    r"trying to initialize the default (?P<torch>process) group twice",
)
def _started_twice(case: Case) -> Cause:
    fix = Fix("Give each model a process of its own. In a notebook, restart the kernel before running the cell again")
    title = "A second engine or process group was started in one process"
    return Cause(title, [fix], layer="PyTorch" if case("torch") else case.raiser)


@rule(
    "context-too-long",
    "vLLM",
    r"maximum context length is (?P<most>\d+) tokens",
    r"(?:is longer than the maximum model length|is too long and exceeds limit) of (?P<most>\d+)",
)
def _request_too_long(case: Case) -> Cause:
    fix = Fix("Shorten the prompt or lower max_tokens, or serve with a larger --max-model-len")
    return Cause(f"A prompt with its answer is longer than the {case('most')} tokens served", [fix])


@rule(
    "chat-template",
    "vLLM",
    r"default chat template is no longer allowed|tokenizer\.chat_template is not set",
    r"(?P<roles>Conversation roles must alternate|System role not supported)",
)
def _chat_template(case: Case) -> Cause:
    if case("roles"):
        fix = Fix("Send user and assistant in turn, with the system's text in the first message")
        return Cause("The model's chat template refuses these roles", [fix])
    fix = Fix("Serve the model's instruction-tuned form, give --chat-template, or use /v1/completions")
    return Cause("The model has no chat template", [fix])


@rule("gpu-busy", "vLLM", r"Error in memory profiling")
def _memory_changed(case: Case) -> Cause:
    fix = Fix("Start servers that share a GPU one after another, or give each its own")
    return Cause("Another process changed the GPU's free memory while vLLM measured it", [fix])


@rule(
    "unknown-option", "vLLM", r"error: unrecognized arguments: (?P<option>\S+)|error: argument (?P<chosen>\S+): invalid"
)
def _unknown_option(case: Case) -> Cause:
    fix = Fix("Compare it with this release's --help. A container's entry point may already give the command")
    return Cause(f"This release does not take `{case('option') or case('chosen')}` as it was given", [fix])


RULES = rules_in(globals())
