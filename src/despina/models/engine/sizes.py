"""How long a sequence may be, and how many pages the cache has."""

from __future__ import annotations

from collections.abc import Mapping

import psutil
import torch
from torch import nn

from despina.core.integers import cdiv
from despina.models.engine.generic import Unsupported
from despina.models.engine.runner import Network
from despina.models.errors import ModelError

_CACHE_SHARES = {"cuda": 0.8, "cpu": 0.1}


def longest_context(network: Network) -> int | None:
    stated = getattr(network.model.config.get_text_config(), "max_position_embeddings", None)
    return min(filter(None, (stated, network.max_context)), default=None)


def _short_context(model: nn.Module) -> int | None:
    """LongRoPE has one set of frequencies for sequences up to some length, and another for longer ones."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None)
    is_long = isinstance(rope, Mapping) and rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if rope and is_long else None


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    # Loading leaves the weights' unquantised copies in PyTorch's cache.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def context_and_pages(
    network: Network,
    context: int | None,
    sequences: int,
    cache_share: float | None,
    cache_tokens: int | None,
    page_size: int,
    token_bytes: int,
) -> tuple[int, int]:
    device, longest = network.model.device, longest_context(network)
    if context is not None and longest is not None and context > longest:
        if longest == network.max_context:
            raise Unsupported(f"its attention is in chunks of {longest} tokens, and the context of {context} is longer")
        raise ModelError(f"a context of {context} tokens is more than the model's, which is {longest}")
    free = _free_bytes(device)
    if cache_tokens is None:
        pages = int(free * (cache_share or _CACHE_SHARES[device.type])) // (page_size * token_bytes)
    else:
        pages = cdiv(cache_tokens, page_size)
    if pages * page_size * token_bytes > free:
        raise ModelError(f"a cache of {cache_tokens} tokens does not fit, as memory is free for {free // token_bytes}")
    if pages * page_size < (context or 1):
        raise ModelError(
            f"the KV cache holds {pages * page_size} tokens, too few for a context of {context or 1}; "
            "give it more memory, or choose a shorter context"
        )
    context = context or min(filter(None, (longest, _short_context(network.model), pages * page_size)))
    # A share takes no more than the running requests could fill.
    return context, pages if cache_tokens else min(pages, sequences * cdiv(context, page_size))
