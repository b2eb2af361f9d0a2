"""A Hugging Face Mamba model on scanfold's operations: prefill, decoding and training, after one call.

It needs torch and transformers. The model is small and random; `from_pretrained` works alike.
"""

import copy

import torch
from transformers import MambaConfig, MambaForCausalLM

from scanfold.mamba import accelerate


def models():
    """One model twice: on transformers' own path, and on scanfold's."""
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, initializer_range=0.5))
    return model, accelerate(copy.deepcopy(model))


def trained(model, tokens):
    """The logits, the loss and the gradients of one step of training."""
    output = model.train()(tokens, labels=tokens, use_cache=False)
    return output.logits, output.loss, *torch.autograd.grad(output.loss, list(model.parameters()))


def generated(model, tokens, **options):
    return model.eval().generate(tokens, max_new_tokens=8, do_sample=False, **options)[:, tokens.shape[1] :]


def main():
    plain, fast = models()
    tokens = torch.randint(1, 96, (2, 20))
    pairs = zip(trained(plain, tokens), trained(fast, tokens), strict=True)
    worst = max(((ours - theirs).abs().max() / theirs.abs().max()).item() for theirs, ours in pairs)
    print(f"Logits, loss and gradients differ by at most {worst:.1e} of their largest value.")
    print("transformers generates", generated(plain, tokens).tolist())
    print("scanfold generates    ", generated(fast, tokens).tolist())


if __name__ == "__main__":
    main()
