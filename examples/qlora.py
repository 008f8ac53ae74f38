"""Fine-tunes a 4-bit model with LoRA, and puts the adapter on the original model.

It needs `pip install 'despina[models]' peft`, and runs on a GPU or, in a few minutes, on the CPU.
"""

import tempfile
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from despina.models import DespinaConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Python's language reference, in pieces of 128 tokens.
tokenizer = AutoTokenizer.from_pretrained(NAME)
train, held_out = (
    tokenizer(topics[topic], return_tensors="pt", verbose=False).input_ids[0, : 128 * pieces].view(pieces, 128)
    for topic, pieces in (("specialnames", 24), ("compound", 4))
)


@torch.no_grad()
def held_out_loss(model):
    return f"{model.eval()(held_out.to(model.device), labels=held_out.to(model.device)).loss:.3f}"


model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=DespinaConfig("nvfp4"))
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
print("4 bits:", held_out_loss(model))

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, num_train_epochs=1, learning_rate=1e-3, gradient_checkpointing=True
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in train]).train()
    print("4 bits with the adapter:", held_out_loss(model))
    model.save_pretrained(folder)

    original = AutoModelForCausalLM.from_pretrained(NAME).to(model.device)
    print("Original:", held_out_loss(original))
    print(
        "Original with the adapter merged:",
        held_out_loss(peft.PeftModel.from_pretrained(original, folder).merge_and_unload()),
    )
