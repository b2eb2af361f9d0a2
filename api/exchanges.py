"""The collectives of a sharded call, on `torch.distributed`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scanfold.dsl.errors import ArgumentError
from scanfold.dsl.ir import digest

_WIDEST = 8  # Bytes. Each array starts at a multiple of it, so that it can be read in place.


class Ranks:
    """A process group, by default the whole world. `sent` counts the bytes that this rank has put into exchanges."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.sent = group, 0

    def locate(self) -> tuple[int, int]:
        """This rank, and how many there are."""
        if not dist.is_available() or not dist.is_initialized():
            fix = "Start the script with torchrun, and call torch.distributed.init_process_group() first."
            raise ArgumentError(f"a sharded kernel needs a process group. {fix}")
        if (rank := dist.get_rank(self.group)) < 0:
            raise ArgumentError("this process is not in the sharded kernel's group. Call it only on the group's ranks")
        return rank, dist.get_world_size(self.group)

    def agree(self, length: int, account: str, structure: object = None) -> list[int]:
        """The length of every rank's slice. Unless all give the same `account` and `structure`, all raise.

        A rank that cannot make the call passes a negative length, and its reason as `account`.
        """
        device = "cuda" if dist.get_backend(self.group) == "nccl" else "cpu"
        header = torch.tensor([length, int(digest(account, structure)[:15], 16)], device=device)
        lengths, digests = self._all_gather(header).T.tolist()
        if min(lengths) >= 0 and len(set(digests)) == 1:
            return list(lengths)
        accounts: list[Any] = [None] * len(lengths)
        dist.all_gather_object(accounts, account, self.group)
        listing = "\n".join(f"  rank {accounts.index(told)}: {told}" for told in dict.fromkeys(accounts))
        fix = (
            "All ranks must make the same calls, with the same tensors requiring grad; only slices' lengths may differ."
        )
        raise ArgumentError(f"the ranks disagree about a sharded call:\n{listing}\n{fix}")

    def gather(self, arrays: Sequence[Any]) -> list[Tensor]:
        """Every rank's copy of each array, along a new first dimension, in one collective."""
        tensors = [torch.as_tensor(array) for array in arrays]
        spans = [-(-tensor.nbytes // _WIDEST) * _WIDEST or _WIDEST for tensor in tensors]
        packed = tensors[0].new_zeros(sum(spans), dtype=torch.uint8)
        for tensor, place in zip(tensors, torch.split(packed, spans), strict=True):
            _viewed(place, tensor).copy_(tensor)
        return list(map(_viewed, torch.split(self._all_gather(packed), spans, dim=1), tensors))

    def add(self, array: Any) -> Tensor:
        """The sum of every rank's array."""
        summed = (
            array.clone(memory_format=torch.contiguous_format) if isinstance(array, Tensor) else torch.tensor(array)
        )
        self.sent += summed.nbytes
        dist.all_reduce(summed, group=self.group)
        return summed

    def _all_gather(self, own: Tensor) -> Tensor:
        everyone = own.new_empty((dist.get_world_size(self.group), len(own)))
        self.sent += own.nbytes
        dist.all_gather(list(everyone), own, self.group)
        return everyone


def _viewed(place: Tensor, like: Tensor) -> Tensor:
    return place.view(like.dtype)[..., : like.numel()].view((*place.shape[:-1], *like.shape))
