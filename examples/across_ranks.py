"""Three kernels, each with one axis split over ranks, checked against the whole.

torchrun --nproc-per-node 2 examples/across_ranks.py
"""

import torch
import torch.distributed as dist

import scanfold as sf


def own(tensor, dimension):
    """This rank's slice. In real use, a rank never holds the whole."""
    return tensor.tensor_split(dist.get_world_size(), dimension)[dist.get_rank()]


def scan_over_time(normal):
    """Each rank gets its slice of the output, and a share of the gradient of A."""
    u, delta, B, C = normal(2, 8, 101), normal(2, 8, 101).abs(), normal(2, 4, 101), normal(2, 4, 101)
    A = (-normal(8, 4).abs()).requires_grad_()
    scan = sf.ops.selective_scan.sharded(over="t")
    scan(own(u, -1), own(delta, -1), A, own(B, -1), own(C, -1)).square().sum().backward()
    dist.all_reduce(A.grad)
    return scan, A.grad, torch.autograd.grad(sf.ops.selective_scan(u, delta, A, B, C).square().sum(), A)[0]


def loss_over_the_vocabulary(normal):
    """Labels are global class numbers. Every rank gets the whole loss, so each counts a share of it."""
    logits, labels = normal(6, 1001).requires_grad_(), torch.arange(6) * 200
    mine = own(logits.detach(), -1).requires_grad_()
    loss = sf.ops.cross_entropy.sharded(over="n")
    (loss(mine, labels).mean() / dist.get_world_size()).backward()
    torch.nn.functional.cross_entropy(logits, labels).backward()
    return loss, mine.grad, own(logits.grad, -1)


def attention_over_keys(normal):
    """Every rank has the queries and a slice of the cache, and gets the whole output."""
    q, k, v = normal(1, 4, 3, 16), normal(1, 4, 301, 16), normal(1, 4, 301, 16)
    attention = sf.ops.attention.sharded(over="k")
    return attention, attention(q, own(k, 2), own(v, 2)), torch.nn.functional.scaled_dot_product_attention(q, k, v)


def errors():
    """For each: the largest error as a share of the largest value, and the bytes that this rank sent."""
    generator = torch.Generator().manual_seed(0)
    for example in (scan_over_time, loss_over_the_vocabulary, attention_over_keys):
        kernel, got, expected = example(lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64))
        yield example.__name__, ((got - expected).abs().max() / expected.abs().max()).item(), kernel.bytes_sent


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, error, sent in errors():
        if dist.get_rank() == 0:
            print(f"{name}: off by {error:.0e}, with {sent:,} bytes sent")
    dist.destroy_process_group()
