"""A minGRU, written as the body of its loop, learns to repeat symbols that it saw 24 steps before.

scanfold derives the scan, proves it, and derives its backward. It needs torch.
"""

import torch
from torch import nn

import scanfold as sf

SYMBOLS, COPIED, GAP, WIDTH = 8, 4, 20, 64


@sf.recurrence
def step(h, z, candidate):
    return (1 - z) * h + z * candidate


@sf.kernel("b t d, b t d -> b t d")
def min_gru(gate, candidate):
    return step.scan(sf.sigmoid(gate), candidate, over="t")


class Model(nn.Module):
    """Only the recurrence carries anything from one position to another."""

    def __init__(self):
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS + 1, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * COPIED + GAP, WIDTH))
        self.project = nn.Linear(WIDTH, 2 * WIDTH)
        self.read = nn.Sequential(nn.Linear(2 * WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, SYMBOLS))
        nn.init.constant_(self.project.bias[:WIDTH], -3)  # The gates start nearly shut, so that memories last.

    def forward(self, tokens):
        x = self.symbols(tokens) + self.positions
        h = min_gru(*self.project(x).chunk(2, dim=-1))
        return self.read(torch.cat([h, x], dim=-1)[:, -COPIED:])


def batch(size):
    """Some symbols and then blanks; the last outputs should be those symbols."""
    symbols = torch.randint(SYMBOLS, (size, COPIED))
    return nn.functional.pad(symbols, (0, GAP + COPIED), value=SYMBOLS), symbols


def train(steps=150):
    """The share of symbols that the trained model copies rightly, on new sequences."""
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for count in range(steps):
        tokens, symbols = batch(64)
        loss = sf.ops.cross_entropy(model(tokens), symbols).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if count % 25 == 0:
            print(f"step {count:3}: loss {loss.item():.3f}")
    tokens, symbols = batch(64)
    return (model(tokens).argmax(-1) == symbols).float().mean().item()


if __name__ == "__main__":
    print(f"{train():.1%} of symbols copied; chance is {1 / SYMBOLS:.1%}")
