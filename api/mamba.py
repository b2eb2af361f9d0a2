"""Runs Hugging Face's Mamba models on scanfold's operations."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.models.mamba import modeling_mamba as mamba

from scanfold import ops
from scanfold.dsl.errors import ArgumentError, ToolchainError

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Switches a Mamba model's scans, norms and loss to scanfold, in place. Its parameters stay as they are."""
    if not hasattr(mamba, "causal_conv1d_forward"):
        raise ToolchainError("this release of transformers has an older Mamba. Run: pip install 'transformers>=5.27'")
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(type(module) in (mamba.MambaMixer, Mixer) for module in modules):
        raise ArgumentError(f"a {type(model).__name__} has no MambaMixer. Pass a MambaModel or a MambaForCausalLM")
    for module in modules:
        module.__class__ = _FASTER.get(type(module), type(module))
        if isinstance(module, mamba.MambaForCausalLM):
            module.loss_function = causal_lm_loss
    return model


class Mixer(mamba.MambaMixer):  # type: ignore[misc]
    """Channels stay the fastest axis throughout, as the projections on both sides have them."""

    def forward(
        self, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        cache, layer = kwargs.pop("cache_params", cache), self.layer_idx
        if cache is not None and cache.get_recurrent_states_to_keep(layer):  # Speculative decoding keeps several.
            return super().forward(hidden_states, cache=cache, attention_mask=attention_mask, **kwargs)
        u, gate = self.in_proj(mamba.apply_mask_to_padding_states(hidden_states, attention_mask)).chunk(2, dim=-1)
        u = mamba.causal_conv1d_forward(self.conv1d, u.mT, cache, layer, activation=self.activation, **kwargs)
        u = mamba.apply_mask_to_padding_states(u.mT, attention_mask).contiguous()
        step, B, C = self.x_proj(u).split([self.time_step_rank, self.ssm_state_size, self.ssm_state_size], dim=-1)
        delta, A = nn.functional.linear(step, self.dt_proj.weight), -torch.exp(self.A_log.float())
        state = None if cache is None else cache.get_recurrent_state(layer, state_idx=0)
        if state is not None and u.shape[1] == 1:
            state = state.clone()
            token = (state, u[:, 0], delta[:, 0], A, B[:, 0], C[:, 0], self.D, gate[:, 0], self.dt_proj.bias)
            y = ops.selective_state_update(*token, True)[:, None]
        else:
            series = (u.mT, delta.mT, A, B.mT, C.mT, self.D, gate.mT, self.dt_proj.bias)
            y = ops.selective_scan(*series, True, cache is not None, state)
            y, state = (y.mT, None) if cache is None else (y[0].mT, y[1])
        if cache is not None:
            cache.update_recurrent_state(state, layer)
        return self.out_proj(y.to(hidden_states.dtype))


class Norm(mamba.MambaRMSNorm):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> Any:
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The mean loss on each next token. It serves as the `loss_function` of any causal language model."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    losses: Tensor = ops.cross_entropy(logits.float(), targets, ignore_index)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / torch.as_tensor(count, device=logits.device)


_FASTER: dict[type[nn.Module], type[nn.Module]] = {mamba.MambaMixer: Mixer, mamba.MambaRMSNorm: Norm}
