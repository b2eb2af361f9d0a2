"""GPT-2's next-token probabilities on a paragraph, through the softmax of online_softmax.py.

It needs torch and transformers, and downloads openai-community/gpt2 (550 MB) on first use.
"""

import torch
from online_softmax import softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

import scanfold as sf

MODEL = "openai-community/gpt2"
PARAGRAPH = (
    "A running total looks like work that must be done one step at a time. But addition is associative, so a long "
    "list can be cut into pieces, each piece can be summed by itself, and the partial sums can be joined at the end. "
    "The same trick works for any operation that can be regrouped, which is why it runs so well on a graphics"
)


def read(text):
    """The tokenizer, the text's tokens, and the model's logits after each."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return tokenizer, tokens[0], model(tokens).logits[0]


def report(tokenizer, tokens, logits):
    probabilities = softmax(logits)
    perplexity = sf.ops.cross_entropy(logits[:-1], tokens[1:]).mean().exp()
    difference = (probabilities - logits.softmax(-1)).abs().max()
    print(f"{len(tokens)} tokens, perplexity {perplexity:.2f}, at most {difference:.1e} from torch's softmax. Next:")
    for probability, token in zip(*probabilities[-1].topk(5), strict=True):
        print(f"  {probability:.3f} {tokenizer.decode(token)!r}")


if __name__ == "__main__":
    print(PARAGRAPH, "...")
    report(*read(PARAGRAPH))
