"""One resumable training loop for every stage: Muon for matrices, AdamW for the rest."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

DEFAULT_RUN = Path.home() / ".cache" / "jiuzhang-sticker-training"
SAVE_EVERY_SECONDS = 60
WEIGHT_DECAY = 0.01


def orthogonalised(matrices: Tensor) -> Tensor:
    """Make each of a stack of wide matrices nearly orthogonal, by Newton-Schulz iteration."""
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16().contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": 0.92, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                if not self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
                average = self.state[weight]["average"]
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = weight.grad.lerp(average, group["momentum"]).flatten(1)
                by_shape[update.shape].append((weight, update))
        for (rows, columns), pairs in by_shape.items():
            stack = torch.stack([update for _, update in pairs])
            stack = orthogonalised(stack.mT).mT if rows > columns else orthogonalised(stack)
            for (weight, _), update in zip(pairs, stack, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * max(rows, columns) ** 0.5)


def train(
    model: nn.Module,
    loss_at: Callable[[int], dict[str, Tensor]],
    checkpoint: Path,
    steps: int,
    rate: float,
    rate_share: Callable[[str], float] = lambda name: 1.0,
) -> None:
    """Minimise `loss_at(step)["loss"]` and log every entry. The rate falls linearly over the last 60% of the steps.

    `rate_share` gives each weight, by its name, a share of the rate.
    """
    matrices = defaultdict(list)
    others = defaultdict(list)
    for name, weight in model.named_parameters():
        is_table = name.endswith(("_table", "embed_tokens.weight"))
        if weight.squeeze().ndim > 1 and not is_table:
            matrices[rate_share(name)].append(weight)
        else:
            others[rate_share(name)].append(weight)
    shares = [*matrices, *others]
    optimisers: list[torch.optim.Optimizer] = [Muon(group, WEIGHT_DECAY) for group in matrices.values()]
    optimisers += [torch.optim.AdamW(group, betas=(0.9, 0.99), weight_decay=0, fused=True) for group in others.values()]
    first = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        first = saved["step"]
        model.load_state_dict(saved["model"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    history: dict[str, list[float]] = defaultdict(list)
    last_save = time.monotonic()
    for step in range(first, steps):
        torch.manual_seed(step)
        with torch.autocast("cpu", torch.bfloat16):
            figures = loss_at(step)
        figures["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, share in zip(optimisers, shares, strict=True):
            optimiser.param_groups[0]["lr"] = share * rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        for name, value in figures.items():
            history[name].append(value.item())
        if time.monotonic() - last_save > SAVE_EVERY_SECONDS or step == steps - 1:
            means = "  ".join(f"{name} {sum(values) / len(values):.4f}" for name, values in history.items())
            cost = f"core-minutes {time.process_time() / 60:.1f}"
            print(f"{time.strftime('%X')} {checkpoint.stem} {step + 1}/{steps}  {means}  {cost}", flush=True)
            states = [optimiser.state_dict() for optimiser in optimisers]
            torch.save({"step": step + 1, "model": model.state_dict(), "optimisers": states}, f"{checkpoint}.part")
            Path(f"{checkpoint}.part").replace(checkpoint)
            history.clear()
            last_save = time.monotonic()


def restored(model: nn.Module, checkpoint: Path) -> nn.Module:
    model.load_state_dict(torch.load(checkpoint, weights_only=True)["model"])
    return model


def latest(run: Path, name: str) -> Path:
    """Find a stage's checkpoint, or its starting weights if the run has left that stage out."""
    return run / name if (run / name).exists() else run / "start" / name


def epoch_batch(step: int, size: int, population: int) -> Tensor:
    """Return batch `step` of an endless run of shuffled epochs, so that every subject is seen equally often."""
    epoch, offset = divmod(step * size, population)
    orders = [torch.randperm(population, generator=torch.Generator().manual_seed(e)) for e in (epoch, epoch + 1)]
    return torch.cat(orders)[offset : offset + size]
