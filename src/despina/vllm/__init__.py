"""The plugin for vLLM. It adds names to `--quantization` and `--attention-backend`, and acts only if one is given.

vLLM imports this module and `config` in each of its processes, so neither loads Despina's operators.
"""

from typing import Any

_ATTENTION = "despina.vllm.attention.Backend"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from despina.vllm.config import CONFIGS

    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
    register_attention()


def register_attention() -> Any:
    """Gives the back end's member of vLLM's enumeration."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not hasattr(AttentionBackendEnum, "register"):
        # vLLM 0.26 has one name for all plugins' attention.
        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, _ATTENTION)
        return AttentionBackendEnum.CUSTOM
    if "DESPINA" not in AttentionBackendEnum.__members__:
        register_backend("DESPINA", _ATTENTION)
        # `vllm serve` pickles its settings for a new process, which reads them before it loads any plugin.
        AttentionBackendEnum.DESPINA.__reduce_ex__ = lambda protocol: (register_attention, ())
    return AttentionBackendEnum.DESPINA
