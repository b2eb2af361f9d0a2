"""GPT-2's loss on a paragraph and its gradient, through sf.ops.cross_entropy in float32 and torch's in float64.

It needs torch and transformers, and downloads openai-community/gpt2 (550 MB) on first use.
"""

import torch
from next_token import MODEL, PARAGRAPH
from transformers import AutoModelForCausalLM, AutoTokenizer

import scanfold as sf


def both_ways():
    """For scanfold and for torch: the loss, and its gradients by the logits and by the last block's parameters."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(PARAGRAPH, return_tensors="pt").input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    parameters = list(model.transformer.h[-1].requires_grad_().parameters())
    logits = model(tokens[None]).logits[0, :-1]
    losses = (
        sf.ops.cross_entropy(logits, tokens[1:]).mean(),
        torch.nn.functional.cross_entropy(logits.double(), tokens[1:]),
    )
    return [(loss.detach(), *torch.autograd.grad(loss, [logits, *parameters], retain_graph=True)) for loss in losses]


if __name__ == "__main__":
    ours, theirs = both_ways()
    worst = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(ours[1:], theirs[1:], strict=True))
    print(f"The loss is {ours[0]:.6f}, and torch's {theirs[0]:.6f}. Gradients differ by {worst:.1e} of their largest.")
