"""Times a LoRA training step at Llama-3.1-8B's shape on a GPU, and measures its memory.

python benchmarks/models/qlora.py [--batch 4] [--length 1024] [--profile] [WEIGHTS ...]

WEIGHTS are Despina's formats, "nf4" for bitsandbytes, and "bf16" for transformers alone. All get one recipe: PEFT's
FP32 adapters of rank 16 on every linear layer, BF16 autocast, gradient checkpointing, transformers' loss and fused
AdamW. The weights are random. Memory is the most that PyTorch allocated in a step, with the model's own tensors.
"""

import argparse
import importlib.util
import statistics
import time

import peft
import torch
import transformers
from decoding import print_kernels

from despina import models
from despina.bench.operators.decoding import dense_model
from despina.ops import FORMATS

ROUNDS = 3


def with_nf4(model):
    """What `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")` makes, computing in BF16."""
    import bitsandbytes

    for name, dense in list(model.model.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            options = {"quant_type": "nf4", "compress_statistics": False}
            sizes = dense.in_features, dense.out_features
            layer = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **options)
            weight = bitsandbytes.nn.Params4bit(dense.weight.data, requires_grad=False, module=layer, **options)
            layer.weight = weight.to(dense.weight.device)
            model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


class Training:
    def __init__(self, weights, small=False):
        model = dense_model(small)
        if weights == "nf4":
            with_nf4(model)
        elif weights != "bf16":
            models.optimize(model, weights)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        self.model = peft.get_peft_model(model, config).train()
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def prepared(weights, tokens):
    """A model that has taken two steps, the bytes that the second needed, and the first loss."""
    others = torch.cuda.memory_allocated()
    training = Training(weights)
    loss = training.step(tokens)
    torch.cuda.reset_peak_memory_stats()
    training.step(tokens)
    return training, torch.cuda.max_memory_allocated() - others, loss


def seconds(trainings, tokens, rounds=ROUNDS):
    """The median wall-clock time of a step of each, with the host's. They take turns."""
    times = {name: [] for name in trainings}
    for _ in range(rounds):
        for name, training in trainings.items():
            start = time.perf_counter()
            training.step(tokens)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def random_tokens(batch, length):
    return torch.randint(128000, (batch, length), generator=torch.Generator().manual_seed(1)).cuda()


def main():
    peers = ["bf16", *(["nf4"] if importlib.util.find_spec("bitsandbytes") else [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", default=[*peers, "nvfp4"], help=f"bf16, nf4, {', '.join(FORMATS)}")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--profile", action="store_true", help="list the kernels of the last one's step")
    arguments = parser.parse_args()

    tokens = random_tokens(arguments.batch, arguments.length)
    ready = {weights: prepared(weights, tokens) for weights in arguments.weights}
    times = seconds({weights: each[0] for weights, each in ready.items()}, tokens)
    print(f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}, PEFT {peft.__version__}")
    print("| Weights | ms a step | Tokens/s | GB | First loss |")
    for weights, (_, memory, loss) in ready.items():
        speed = f"{1e3 * times[weights]:.0f} | {tokens.numel() / times[weights]:.0f}"
        print(f"| {weights} | {speed} | {memory / 1e9:.1f} | {loss:.2f} |")
    if arguments.profile:
        print_kernels(lambda _: ready[arguments.weights[-1]][0].step(tokens), steps=1)


if __name__ == "__main__":
    main()
