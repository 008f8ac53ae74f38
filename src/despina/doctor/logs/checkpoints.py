"""Models whose files cannot be found, read or matched with their class, as they appear in logs."""

from __future__ import annotations

from despina.doctor.findings import Fix
from despina.doctor.logs.rules import Case, Cause, rule, rules_in


@rule(
    "model-not-found",
    "transformers",
    r"is not a local folder and is not a valid model identifier|Repo id must (?:be in the form|use alphanumeric)",
    r"does not appear to have a file named|Invalid repository ID or local directory|Cannot find any model weights",
    r"Can't load (?:the configuration of|tokenizer for)|No supported config format found",
    r"(?P<gated>Cannot access gated repo|trying to access a gated repo)",
)
def _model_not_found(case: Case) -> Cause:
    if case("gated"):
        return Cause("The model is gated, and this login has no access", [Fix("Accept its terms", ["hf auth login"])])
    fix = Fix("Name the folder that holds config.json and the weights. In a container, mount it and give that path")
    return Cause("No complete model has that path or name", [fix], layer=case.raiser)


@rule(
    "checkpoint-damaged",
    "PyTorch",
    r"Error while deserializing header|PytorchStreamReader failed|invalid load key|failed finding central directory",
)
def _checkpoint_damaged(case: Case) -> Cause:
    fix = Fix("Download it again. A clone without Git LFS holds only pointers to the weights")
    return Cause("A file of weights is cut short, or is not what its name says", [fix])


@rule(
    "checkpoint-mismatch",
    "PyTorch",
    r"KeyError: '[\w.]{0,200}\.(?:\w*weight|bias|qzeros|g_idx|\w*scale|absmax|_extra_state)[\w.]*'",
    r"There is no module or parameter named|Following weights were not initialized from checkpoint",
    r"(?:Missing|Unexpected) key\(s\) in state_dict|size mismatch for [\w.]+: copying a param",
    r"assert (?:param_data|param|loaded_weight)\.(?:shape|size\(\))\S* ==",
    r"Attempted to load weight \(.{0,80}?into param",
)
def _checkpoint_mismatch(case: Case) -> Cause:
    title = "The checkpoint's tensors are not those of the model that loads it"
    if case.log.search(r"\._extra_state"):
        why = "TransformerEngine's layers keep their FP8 state in `_extra_state`, which only one of the two has."
        return Cause(title, [Fix("Load it with strict=False")], why, layer="TransformerEngine")
    why = "It is quantised or laid out in a way that this release does not read for this model, or it is an adapter."
    fix = Fix("Upgrade the library that loads it, name its quantisation, or merge the adapter first")
    return Cause(title, [fix], why, layer=case.raiser)


@rule(
    "checkpoint-mismatch",
    "vLLM",
    r"Cannot find the config file for (?P<method>\w+)",
    r"Quantization method specified in the model config \(\S+\) does not match .{0,80}?\((?P<method>\w+)\)",
)
def _not_that_quantisation(case: Case) -> Cause:
    fix = Fix("Leave out --quantization, which names how a checkpoint is stored, or take a checkpoint of that kind")
    return Cause(f"The checkpoint is not quantised with {case('method')}", [fix])


@rule("checkpoint-refused", "PyTorch", r"Weights only load failed")
def _weights_only(case: Case) -> Cause:
    fix = Fix("Upgrade the caller. If you trust the file, pass weights_only=False, which lets it run code")
    return Cause("The checkpoint holds more than tensors, which torch.load refuses from PyTorch 2.6 on", [fix])


@rule(
    "checkpoint-refused", "transformers", r"(?:set|setting|pass) (?:the option |the argument )?`?trust_remote_code=True"
)
def _remote_code(case: Case) -> Cause | None:
    # vLLM gives this advice with every tokenizer that fails.
    if case.log.search(r"Failed to load the (?:tokenizer|model config)") and not case.log.search(
        r"execute|custom code"
    ):
        return None
    fix = Fix("If you trust its authors, pass trust_remote_code=True, or --trust-remote-code")
    return Cause("The model comes with code of its own, which is not run unless you allow it", [fix])


@rule(
    "version-mismatch",
    "transformers",
    r"`?rope_scaling`? must be a dictionary with|data did not match any variant of untagged enum",
    r"Tokenizer class \w+ does not exist or is not currently imported|Unknown RoPE scaling type",
    r"rope_scaling\[\"(?:type|factor)\"\].{0,80}?KeyError|assert \"factor\" in rope_scaling",
)
def _model_too_new(case: Case) -> Cause:
    fix = Fix("Upgrade them, and vLLM if it loads the model", [case.pip.install("--upgrade", "transformers")])
    return Cause("The model's files are newer than the transformers, tokenizers or vLLM that reads them", [fix])


@rule("version-mismatch", "transformers", r"'(?P<name>\w+)' is already used by a Transformers config")
def _registered_twice(case: Case) -> Cause:
    fix = Fix("Upgrade vLLM, or install a transformers of its date")
    return Cause(f"transformers is newer than the package that registers `{case('name')}` with it", [fix])


RULES = rules_in(globals())
