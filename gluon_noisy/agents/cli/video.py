"""Recording a policy at play. It needs the ``video`` extra."""

from __future__ import annotations

import math
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import mxnet as mx
import numpy as np

from ..envs.games import import_extra
from ..envs.making import open_envs
from ..envs.playing import seeded_globals
from ..run.evaluation import greedy_returns, new_seeds
from ..run.folder import RunFolder
from ..run.policy import exported_policy

_ENCODINGS = {".mp4": {}, ".gif": {"codec": "gif", "pix_fmt_out": "rgb8"}}
_SMALLEST_SIDE = 200  # smaller frames are enlarged


def record_video(run: RunFolder, file: str, seed: int = 0) -> None:
    """Write the first episode that `evaluate` plays with noise off."""
    suffix = Path(file).suffix.lower()
    if suffix not in _ENCODINGS:
        raise ValueError(f"video must be an .mp4 or a .gif file, got {file!r}")
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    settings, policy = run.settings_to_run(), exported_policy(run)
    with ExitStack() as stack:
        if "rgb_array" not in open_envs(stack, settings, 1)[0].metadata.get("render_modes", ()):
            raise ValueError(
                f"{settings.env_id} has no render mode 'rgb_array', so it has no video"
            )
    with seeded_globals(seed), ExitStack() as stack:
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"video{suffix}")
        (env,) = open_envs(stack, settings, 1, render_mode="rgb_array")
        env.reset(seed=seed)
        height, width, _ = _frame(env).shape
        fps = env.metadata.get("render_fps") or 30
        options = {"fps": fps, "macro_block_size": 1, **_ENCODINGS[suffix]}
        with closing(ffmpeg.write_frames(str(draft), (width, height), **options)) as writer:
            writer.send(None)

            def film(observation: Any) -> Any:
                writer.send(_frame(env))
                return observation

            filmed = gym.wrappers.TransformObservation(env, film, None)
            greedy_returns(policy, [filmed], new_seeds(seed, 1), settings, mx.cpu())
        shutil.copyfile(draft, file)


def _frame(env: Any) -> np.ndarray:
    try:
        frame = np.asarray(env.render())[..., :3]
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{env.spec.id} cannot draw itself: {error}") from error
    if frame.dtype.kind == "f" and frame.max() <= 1:
        frame = frame * 255
    zoom = math.ceil(_SMALLEST_SIDE / min(frame.shape[:2]))
    frame = frame.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
    to_even = [(0, side % 2) for side in frame.shape[:2]]  # as MP4 needs
    return np.pad(frame, [*to_even, (0, 0)])
