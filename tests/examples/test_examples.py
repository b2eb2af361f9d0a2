"""Each example runs as a script, and what it computes matches a loop, SciPy or torch."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import scipy.special
import torch
from support.backends import assert_close, normal
from support.loops import affine_loop, selective_scan_loop

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(monkeypatch):
    """Imports an example as Python does a script: beside the others."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_online_softmax(example, capsys):
    module, x = example("online_softmax"), 30 * normal(4096, 1024)
    assert_close(module.softmax(x), scipy.special.softmax(x.astype(float), -1))
    module.main()
    assert re.search(r"(?s)proved associative.*agrees with the reference", capsys.readouterr().out)


def test_ssm_scan(example, capsys):
    module = example("ssm_scan")
    assert_close(module.recurrence(normal(4), normal(4, seed=1)), affine_loop(normal(4), normal(4, seed=1))[0])
    inputs = normal(2, 64, 512), abs(normal(2, 64, 512, seed=1)), -abs(normal(64, 16))
    inputs += normal(2, 16, 512), normal(2, 16, 512, seed=1)
    assert_close(module.selective_scan(*inputs), selective_scan_loop(*inputs)[0])
    module.main()
    assert re.search(r"(?s)proved associative.*17\.\].*agrees with the reference", capsys.readouterr().out)


def test_only_the_naive_softmax_overflows(example, capsys):
    module, x = example("three_softmaxes"), normal(4, 3)
    for kernel in (module.naive, module.safe, module.online):
        assert_close(kernel(x), scipy.special.softmax(x.astype(float), -1))
    module.main()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "nan" in line] == ["naive"] * 2


def test_next_token_probabilities_of_gpt2_match_torch(example, capsys):
    module = example("next_token")
    try:
        tokenizer, tokens, logits = module.read(module.PARAGRAPH)
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    assert logits.shape == (len(tokens), 50257) and len(tokens) > 50
    np.testing.assert_allclose(module.softmax(logits), logits.double().softmax(-1), rtol=2e-5, atol=1e-30)
    module.report(tokenizer, tokens, logits)
    perplexity = torch.nn.functional.cross_entropy(logits[:-1].double(), tokens[1:]).exp().item()
    assert numbers_in(capsys.readouterr().out)[0] == pytest.approx(perplexity, abs=0.01)


def test_advantages_stop_at_the_end_of_each_episode(example, capsys):
    module = example("advantages")
    reward, value, next_value = (normal(300, 20, seed=seed) for seed in range(3))
    terminated, truncated = normal(300, 20, seed=3) > 2, normal(300, 20, seed=4) > 2
    expected, later = np.empty((300, 20)), 0.0
    for t in reversed(range(300)):
        surprise = reward[t] + 0.9 * next_value[t].astype(float) * ~terminated[t] - value[t]
        expected[t] = later = surprise + 0.9 * 0.8 * later * ~(terminated[t] | truncated[t])
    got = module.advantages(reward, value, next_value, terminated, truncated, 0.9, 0.8)
    assert_close(got, (expected, expected + value))
    module.main()
    assert numbers_in(capsys.readouterr().out) == [0.885, 0.94, -0.832, -0.885, -0.94]


def test_the_iir_filter_matches_scipy(example, capsys):
    module, x = example("iir_filter"), normal(3, 48_000)
    for cutoff, tolerance in ((1000, 2e-5), (100, 2e-3)):
        expected = scipy.signal.lfilter(*scipy.signal.butter(2, cutoff, fs=48_000), x.astype(float))
        assert_close(module.biquad(x, *module.low_pass(cutoff, 48_000)), expected, tolerance)
    module.main()
    assert numbers_in(capsys.readouterr().out) == pytest.approx([0, -3, -42.7], abs=0.1)


def kalman_loop(y, f, q, r, mean, variance):
    for observed in y:
        mean, variance = f * mean, f * f * variance + q
        if not np.isnan(observed):
            gain = variance / (variance + r)
            mean, variance = mean + gain * (observed - mean), (1 - gain) * variance
        yield mean, variance


def test_the_kalman_filter_matches_its_loop(example, capsys):
    module, y = example("kalman_filter"), normal(100_000, dtype=float)
    y[::7] = y[500:900] = np.nan
    parameters = 0.98, 0.05, 2.0, 3.0, 10.0
    assert_close(module.kalman(y, *parameters), tuple(np.transpose(list(kalman_loop(y, *parameters)))))
    module.main()
    observed, estimated, expected = numbers_in(capsys.readouterr().out)[-3:]
    assert estimated < observed / 2 and estimated == pytest.approx(expected, rel=0.05)


def test_an_ssm_three_ways_beside_attention(example, tmp_path, capsys):
    module = example("ssm_and_attention")
    model, x = module.draw_model(np.random.default_rng(0)), normal(4, module.CHANNELS)
    expected, kept = module.as_a_loop([part.astype(float) for part in model], x.astype(float))
    for way in (module.as_a_loop, module.as_a_scan, module.token_by_token):
        assert_close(way(model, x), (expected, kept // 2))
    heads = torch.tensor(x).double().reshape(4, module.HEADS, -1).transpose(0, 1)
    causal = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    assert_close(module.cached_attention(x), (causal.transpose(0, 1).flatten(1), 2 * x.nbytes))
    module.main(["--lengths", "3", "4", "--plot", str(tmp_path / "scaling.png")])
    assert capsys.readouterr().out.count("KiB kept") == 8
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["language.md", "operations.md"])
def test_the_examples_in_the_manual_run_as_shown(page):
    result = doctest.testfile(str(ROOT / "docs" / page), module_relative=False)
    assert result.attempted and not result.failed
