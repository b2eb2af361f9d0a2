"""The examples that train: each learns, or gives what torch and transformers give."""

import importlib
from pathlib import Path

import pytest
import torch
from support.backends import assert_close

import scanfold as sf


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Its threads spin, which is slow beside other tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_a_min_gru_learns_to_copy():
    assert importlib.import_module("min_gru").train() > 0.95


def test_gpt2_has_the_loss_and_gradients_that_torch_gives():
    try:
        ours, theirs = importlib.import_module("gpt2_gradient").both_ways()
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    assert_close(ours, theirs, 2e-4)


@pytest.fixture
def mamba():
    return importlib.import_module("mamba_lm")


TOKENS = torch.randint(1, 96, (2, 20), generator=torch.Generator().manual_seed(0))


def test_mamba_has_the_logits_loss_and_gradients_of_transformers(mamba):
    plain, fast = mamba.models()
    assert plain.state_dict().keys() == fast.state_dict().keys()
    assert type(fast.backbone.layers[0].mixer).__module__ == "scanfold.mamba"
    assert_close(mamba.trained(fast, TOKENS), mamba.trained(plain, TOKENS), 1e-4)


def test_mamba_generates_the_same_tokens_from_padded_prompts(mamba):
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    options = {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 8}
    theirs, ours = (model.eval().generate(TOKENS, do_sample=False, **options) for model in mamba.models())
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, 1e-4)


@torch.no_grad()
def test_mamba_continues_a_cache_with_several_tokens(mamba):
    plain, fast = (model.eval() for model in mamba.models())
    cache = fast(TOKENS[:, :9], use_cache=True).cache
    assert_close(fast(TOKENS[:, 9:], cache=cache, use_cache=True).logits, plain(TOKENS).logits[:, 9:], 1e-4)


def test_a_model_with_no_mamba_layer_is_refused():
    from scanfold.mamba import accelerate

    with pytest.raises(sf.ArgumentError, match="no MambaMixer"):
        accelerate(torch.nn.Linear(2, 2))
