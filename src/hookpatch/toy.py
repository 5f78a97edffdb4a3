"""A toy model with a known mechanism: a branched MLP that learns whether two signs agree."""

import torch
from torch import Tensor, nn

from hookpatch.hooks.state import preserve_rng_state
from hookpatch.hooks.undo_log import restore_state_on_error

INPUT_SIZE = 6
WIDTH = 12
HEAD_WIDTH = 8


class Concat(nn.Module):
    """`torch.cat` as a module, so that its output can be patched by path."""

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=-1)


class BranchedMLP(nn.Module):
    """Three ReLU layers in parallel with a skip connection, followed by a small classifier."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(INPUT_SIZE, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)]
        self.main = nn.Sequential(*(m for size in sizes for m in (nn.Linear(*size), nn.ReLU())))
        self.skip = nn.Identity()
        self.concat = Concat()
        self.hidden = nn.Sequential(nn.Linear(WIDTH + INPUT_SIZE, HEAD_WIDTH), nn.ReLU())
        self.logits = nn.Linear(HEAD_WIDTH, 2)
        self.softmax = nn.Softmax(dim=-1)

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.logits(self.hidden(self.concat(self.main(x), self.skip(x))))

    def forward(self, x: Tensor) -> Tensor:
        """Return the probabilities that the signs of x0 and x1 differ, and that they agree."""
        return self.softmax(self.compute_logits(x))


def xor_task(examples: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return inputs and labels. A label is 1 if x0 and x1 have the same sign; x2 on are noise."""
    x = torch.randn(
        examples, INPUT_SIZE, generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return x, (x[:, 0] * x[:, 1] > 0).long()


def corrupt(x: Tensor) -> Tensor:
    """Return the inputs with x1 negated, which flips every label."""
    return torch.cat([x[..., :1], -x[..., 1:2], x[..., 2:]], dim=-1)


@restore_state_on_error
def train(*, freeze_main: bool = False, steps: int = 500, seed: int = 0) -> BranchedMLP:
    """Return a model trained on `xor_task`. `freeze_main` leaves its main branch untrained."""
    with preserve_rng_state(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = BranchedMLP()
    trainable_modules = nn.ModuleList([model.hidden, model.logits]) if freeze_main else model
    optimizer = torch.optim.Adam(trainable_modules.parameters(), lr=1e-2)
    x, labels = xor_task(1024, seed)
    with torch.enable_grad():
        for _ in range(steps):
            nn.functional.cross_entropy(model.compute_logits(x), labels).backward()
            optimizer.step()
            model.zero_grad()
    return model.eval()
