"""Ready-made operations, written in the public DSL alone. Each is a plain `sf.kernel`, with all of its methods."""

from scanfold.ops.attentions import attention, merge_attention_states
from scanfold.ops.cumulative import cummax, cumprod, cumsum, linear_recurrence
from scanfold.ops.softmaxes import cross_entropy, log_softmax, logcumsumexp, logsumexp, softmax
from scanfold.ops.state_spaces import selective_scan, selective_state_update, ssm
from scanfold.ops.statistics import argmax, layer_norm, rms_norm, var_mean

__all__ = [
    "argmax", "attention", "cross_entropy", "cummax", "cumprod", "cumsum", "layer_norm", "linear_recurrence",
    "log_softmax", "logcumsumexp", "logsumexp", "merge_attention_states", "rms_norm", "selective_scan",
    "selective_state_update", "softmax", "ssm", "var_mean",
]  # fmt: skip
