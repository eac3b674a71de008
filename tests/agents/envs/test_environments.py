import json

import gymnasium as gym
import mxnet as mx
import numpy as np
import pytest
from gymnasium import spaces

from gluon_noisy.agents import evaluate, resume, train
from gluon_noisy.agents.envs.coding import Coding
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.networks import new_network
from gluon_noisy.agents.settings import Settings

from helpers import QUICK


@pytest.mark.parametrize(
    ("shape", "setting", "channels"),
    [
        ((8, 8, 111), "auto", 111),
        ((17, 9, 9), "auto", 17),
        ((4, 84, 84), "auto", 4),
        ((40, 50, 3), "auto", 3),
        ((3, 40, 50), "auto", 3),
        ((64, 1, 3), "auto", None),
        ((2, 2, 5), "auto", None),
        ((5, 6, 7), "last", 7),
        ((7, 6, 5), "first", 7),
    ],
)
def test_an_images_channels(shape, setting, channels, register):
    env = make_env(register(observations=spaces.Box(0, 255, shape, np.uint8)), None, setting)
    net = new_network(env, Settings(""), mx.cpu())
    assert net(mx.nd.array([env.reset(seed=0)[0]])).asnumpy().shape == (1, 2)
    layers = net.torso.convolutions
    assert (layers[0].weight.shape[1] if len(layers) else None) == channels


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("shape", "end"), [((4, 4, 9), "first"), ((9, 4, 4), "last")])
def test_an_old_run_keeps_the_way_in_which_it_read_an_image(
    version, shape, end, register, tmp_path
):
    env_id = register(observations=spaces.Box(0, 1, shape, np.uint8))
    train(env_id, out=tmp_path, image_channels=end, **{**QUICK, "steps": 5})
    saved = json.loads((tmp_path / "settings.json").read_text())
    saved.update(format=version, image_channels="smaller")
    if version == 1:
        del saved["image_channels"]
        (tmp_path / "spaces.json").unlink()
    (tmp_path / "settings.json").write_text(json.dumps(saved))
    assert len(evaluate(tmp_path, 1)["on"]) == 1
    resume(tmp_path, 10, progress=False)
    assert json.loads((tmp_path / "settings.json").read_text())["image_channels"] == end


def wrapped_pong():
    make_env("ALE/Pong-v5").close()  # registers it
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1), screen_size=42)
    return gym.wrappers.FrameStackObservation(env, 2)


@pytest.mark.filterwarnings("ignore:.*were cut at")
@pytest.mark.parametrize(
    ("env_id", "options", "shape"),
    [
        ("Pong-v4", {}, (4, 84, 84)),
        ("ALE/Backgammon-v5", {}, (4, 84, 84)),  # it has no NOOP
        ("ALE/Pong-v5", {"obs_type": "grayscale", "frameskip": 2}, (4, 84, 84)),
        ("ALE/Pong-v5", {"obs_type": "ram"}, (128,)),
        (wrapped_pong, {}, (2, 42, 42)),
    ],
)
def test_atari_is_prepared_by_what_it_shows(env_id, options, shape, register, tmp_path):
    env_id = register(env_id) if callable(env_id) else env_id
    assert make_env(env_id, options).reset(seed=0)[0].shape == shape
    brief = {"steps": 5, "evaluation_step_limit": 2, "evaluation_envs": 0, "evaluation_episodes": 1}
    assert train(env_id, out=tmp_path, env_options=options, **{**QUICK, **brief}) == 0


@pytest.mark.parametrize("options", [{}, {"frameskip": 2}])
def test_ataris_time_limit_counts_steps(options):
    env = make_env("ALE/Pong-v5", {"max_episode_steps": 20, **options})
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(20)] == [False] * 19 + [True]
    assert env.spec.max_episode_steps == 20


def test_a_game_without_noop_passes_the_check_of_gymnasium_1_1(monkeypatch):
    class Insisting(gym.wrappers.AtariPreprocessing):
        def __init__(self, env, *arguments):
            assert env.unwrapped.get_action_meanings()[0] == "NOOP"
            super().__init__(env, *arguments)

    monkeypatch.setattr(gym.wrappers, "AtariPreprocessing", Insisting)
    env = make_env("ALE/Backgammon-v5")
    assert env.unwrapped.get_action_meanings()[0] == "FIRE"


def test_every_combination_of_nested_actions_has_one_number():
    pair = spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(2)])
    space = spaces.Dict(a=pair, b=spaces.Discrete(3))
    coding = Coding(spaces.Discrete(1), space, "auto")
    actions = [coding.action(number) for number in range(coding.actions)]
    assert all(map(space.contains, actions))
    assert len(set(map(str, actions))) == 24
    assert [x["b"] for x in actions[:4]] == [0, 1, 2, 0]
