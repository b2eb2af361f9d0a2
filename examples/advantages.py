"""Generalised advantage estimation: a scan backwards through time that starts afresh where an episode ends."""

import numpy as np
from ssm_scan import affine

import scanfold as sf


@sf.kernel("t env, t env, t env, t env, t env, (), () -> t env, t env")
def advantages(reward, value, next_value, terminated, truncated, discount=0.99, smoothing=0.95):
    """The advantages and the returns. An episode that is cut short still counts the value of its next state."""
    surprise = reward + discount * sf.where(terminated, 0, next_value) - value
    _, advantage = affine.scan((discount * smoothing, surprise), over="t", reverse=True, reset=terminated | truncated)
    return advantage, advantage + value


def main():
    reward = np.array([[0], [0], [1], [0], [0], [0], [-1]], np.float32)  # One episode is won, and the next lost.
    value, terminated = np.zeros_like(reward), reward != 0
    advantage, _ = advantages(reward, value, value, terminated, np.zeros_like(terminated))
    print("reward   ", reward[:, 0])
    print("advantage", advantage[:, 0].round(3))


if __name__ == "__main__":
    main()
