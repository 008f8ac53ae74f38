"""Finding a model: a preset, a config file, a folder or a name on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina.estimate.configs import model_from_config
from despina.estimate.names import find, suggestion
from despina.estimate.presets import PRESETS
from despina.estimate.records import EstimateError, Model

ModelSource = str | os.PathLike[str] | Mapping[str, Any] | Model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LARGEST_CONFIG_BYTES = 50 * 2**20
# Older ModelOpt checkpoints describe their quantisation in a file of its own.
_MODELOPT_FILE = "hf_quant_config.json"


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_CONFIG_BYTES + 1)
        if len(text) > _LARGEST_CONFIG_BYTES:
            raise EstimateError(f"{path} is too large to be a config. Give the model's config.json, or its folder.")
        return json.loads(text)
    except OSError as error:
        raise EstimateError(f"cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise EstimateError(f"{path} is empty. Download or save it again.") from None
        line = error.doc.split("\n")[error.lineno - 1][max(0, error.colno - 30) : error.colno + 30].strip()
        raise EstimateError(
            f"{path} is not JSON: {error.msg} (line {error.lineno}, column {error.colno}, near {line!r}). "
            "Look for a comment, a comma before a closing bracket, or a file that was cut short."
        ) from None
    except (UnicodeDecodeError, RecursionError):
        raise EstimateError(f"{path} is not JSON in UTF-8 or UTF-16. Give the model's config.json.") from None


def _from_files(config_file: Path, modelopt_file: Path | None, name: str) -> Model:
    config = _read_json(config_file)
    if modelopt_file and isinstance(config, dict):
        described = _read_json(modelopt_file)
        beside = described.get("quantization") if isinstance(described, dict) else None
        if not isinstance(beside, dict):
            raise EstimateError(f"{modelopt_file} has no 'quantization'. Download or save it again.")
        # Where both files describe the weights, only this one may describe the cache.
        own = config.get("quantization_config")
        cache = {"kv_cache_quant_algo": beside.get("kv_cache_quant_algo")}
        config["quantization_config"] = cache | own if own and isinstance(own, dict) else beside
    return model_from_config(config, name)


def _from_path(path: Path) -> Model:
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise EstimateError(f"there is no config.json in the folder {path}.")
    name = (Path(os.path.abspath(file)).parent.name if file.name == "config.json" else "") or file.name
    # Configs that share a folder have a prefix, which ModelOpt's file then has too.
    beside = file.with_name(file.name.removesuffix("config.json") + _MODELOPT_FILE)
    return _from_files(file, beside if beside.exists() else None, name)


def _from_hub(name: str) -> Model:
    preset = suggestion(name.partition("/")[2], PRESETS).replace("mean", "mean the preset")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise EstimateError(
            f"there is no file {name!r}, and fetching it from the hub needs `pip install huggingface_hub`.{preset}"
        ) from None
    try:
        config_file = Path(hf_hub_download(name, "config.json"))
    # Which exceptions the hub's client raises depends on its release and on its HTTP library.
    except Exception as error:
        reason = " ".join(str(error).split())
        raise EstimateError(
            f"there is no file {name!r}, and the hub did not give its config.json.{preset} "
            f"A gated model needs `hf auth login`.\n  The hub's client said: {reason}"
        ) from None
    try:
        return _from_files(config_file, Path(hf_hub_download(name, _MODELOPT_FILE)), name)
    except (EntryNotFoundError, OSError):
        return _from_files(config_file, None, name)


def load_model(source: ModelSource) -> Model:
    """A preset's name wins over a folder of that name, which is then written `./name`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping):
        return model_from_config(source, str(source.get("model_type") or "model"))
    if isinstance(source, str) and (preset := find(source, PRESETS)):
        return preset
    name = os.fspath(source)
    if os.path.exists(expanded := os.path.expanduser(name)):
        return _from_path(Path(expanded))
    is_path = not isinstance(source, str) or name.lower().endswith(".json")
    if _HUB_NAME.fullmatch(name) and not is_path:
        return _from_hub(name)
    if is_path or "/" in name or os.sep in name:
        raise EstimateError(f"there is no file or folder {name!r}.")
    raise EstimateError(
        f"unknown model {name!r}.{suggestion(name, PRESETS)} Give a config.json, a folder, a hub name such as "
        f"Qwen/Qwen3-8B, or one of {', '.join(PRESETS)}."
    )
