"""The plugin for vLLM. It adds names to `--quantization` and `--attention-backend`, and acts only if one is given.

vLLM imports this module and `config` in each of its processes, so neither loads Despina's operators.
"""

_ATTENTION = "despina.vllm.attention.Backend"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from despina.vllm.config import CONFIGS

    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
    if hasattr(AttentionBackendEnum, "register"):
        register_backend("DESPINA", _ATTENTION)
    elif not AttentionBackendEnum.CUSTOM.is_overridden():
        # vLLM 0.26 has one name for all plugins' attention.
        register_backend(AttentionBackendEnum.CUSTOM, _ATTENTION)
