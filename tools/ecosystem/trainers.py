"""FP8 training as accelerate and Lightning set it up, against the same run without FP8."""

import torch
from checking import DEVICE, assert_near

STEPS = 30


def task():
    torch.manual_seed(0)
    layers = torch.nn.LayerNorm(64), torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)
    x = torch.randn(128, 64)
    return torch.nn.Sequential(*layers), torch.utils.data.DataLoader(list(zip(x, x.flip(1))) * STEPS, 128)


def check(train):
    """`train(in_fp8)` returns the model and its losses."""
    import transformer_engine.pytorch as te

    (_, expected), (model, losses) = train(False), train(True)
    layers = [module for module in model.modules() if isinstance(module, te.Linear)]
    assert len(layers) == 2 and all(len(layer.get_extra_state()) for layer in layers), "no delayed scale was used"
    assert losses[-1] < 0.5 * losses[0]
    assert_near("losses", torch.tensor(losses), torch.tensor(expected), 0.02)


def with_accelerate(in_fp8):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import TERecipeKwargs

    AcceleratorState._reset_state(True)
    handlers = [TERecipeKwargs(fp8_format="HYBRID", amax_history_len=8, amax_compute_algo="max")] if in_fp8 else []
    accelerator = Accelerator(mixed_precision="fp8" if in_fp8 else "bf16", kwargs_handlers=handlers)
    model, batches = task()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3), batches)
    losses = []
    for x, y in batches:
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def with_lightning(in_fp8):
    import lightning

    model, batches = task()
    losses = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.model(batch[0]).float(), batch[1].float())
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    precision = "transformer-engine" if in_fp8 else "bf16-true"
    lightning.Trainer(accelerator=DEVICE, devices=1, precision=precision, max_epochs=1, **quiet).fit(
        Regression(), batches
    )
    return model, losses


def lightning_keeps_chosen_layers():
    """It converts no layer of a model that has some of TransformerEngine's already."""
    import transformer_engine.pytorch as te
    from lightning.fabric.plugins import TransformerEnginePrecision

    model = torch.nn.Sequential(te.LayerNormMLP(16, 16), torch.nn.Linear(16, 16))
    assert type(TransformerEnginePrecision(weights_dtype=torch.bfloat16).convert_module(model)[1]) is torch.nn.Linear


CASES = {"accelerate-fp8": lambda: check(with_accelerate), "lightning-fp8": lambda: check(with_lightning)}
CASES["lightning-chosen-layers"] = lightning_keeps_chosen_layers
