"""An environment that does not fit is refused, with the misfit and the way out."""

import enum

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from gluon_noisy.__main__ import main
from gluon_noisy.agents import evaluate, load_policy, train
from gluon_noisy.agents.envs.making import make_env

from helpers import QUICK

# Gymnasium's own checker warns of most of these, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


class Shows(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=None, value=0):
        self.observation_space, self.value = space or spaces.Discrete(2), value

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        return self.value, 0.0, False, False, {}


def refusal(env_id, folder, agent="dqn"):
    """The one line that the command prints. No run is left behind."""
    with pytest.raises(SystemExit) as raised:
        main(["train", env_id, "--steps", "5", "--agent", agent, "--out", str(folder)])
    assert not list(folder.glob("[!.]*"))
    assert "\n" not in str(raised.value)
    assert "register a wrapped one" in str(raised.value)
    return str(raised.value)


BYTES = spaces.Box(0, 1, (2,), np.uint8)


@pytest.mark.parametrize(
    ("space", "value", "named"),
    [
        (BYTES, np.array([0.1, 0.9]), "0.1 for a Box of dtype uint8"),
        (BYTES, np.array([0, 256]), "256 for a Box of dtype uint8"),
        (spaces.Box(0, 255, (4, 4, 3), np.uint8), np.full((4, 4, 3), 0.5), "0.5 for a Box"),
        (spaces.Dict(a=spaces.Tuple([BYTES])), {"a": ([0, 0.9],)}, "0.9 for a Box"),
        (spaces.Box(0, 1, (2,), bool), [0, 2], "2 for a Box of dtype bool"),
        (spaces.Box(0, 1, (2,)), np.zeros(3), "shape (3,) for a space of shape (2,)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), "shape (3, 2)"),
        (spaces.Box(0, 1, (2,)), None, "other than numbers"),
        *[(spaces.Discrete(3), x, f"{x} for Discrete(3)") for x in (3, -1, 1.5)],
        (spaces.MultiDiscrete([2, 2]), np.array([2, 0]), "[2, 0] for MultiDiscrete"),
        (spaces.MultiBinary(2), np.array([0, 0.5]), "for MultiBinary(2)"),
        (spaces.Dict(a=BYTES), {"b": [0, 1]}, "keys"),
        (spaces.Tuple([BYTES] * 2), ([0, 1],), "length"),
    ],
)
def test_an_observation_that_would_be_misread(space, value, named, register, tmp_path):
    assert named in refusal(register(Shows, space=space, value=value), tmp_path)


def test_an_a3c_workers_misfit_is_one_line_too(register, tmp_path):
    assert "3 for Discrete(2)" in refusal(register(Shows, value=3), tmp_path, "a3c")


@pytest.mark.parametrize(
    ("space", "value", "coded"),
    [
        (spaces.Box(0, 1, (2,)), np.array([-3, 7.5]), [-3, 7.5]),
        (BYTES, [2.0, 9.0], [2, 9]),
        (spaces.Box(0, 1, (1,)), 0.5, [0.5]),
        (spaces.Discrete(2), True, [0, 1]),
        (spaces.Dict(a=BYTES), {"a": np.array([[1], [0]])}, [1, 0]),
    ],
)
def test_what_can_be_read_is_accepted_even_out_of_bounds(space, value, coded, register):
    env = make_env(register(Shows, space=space, value=value))
    assert env.reset(seed=0)[0].tolist() == env.step(0)[0].tolist() == coded


@pytest.mark.parametrize(
    ("methods", "named"),
    [
        ({"step": lambda self, action: (0, 0.0, False, {})}, "step must return (observation, rew"),
        ({"reset": lambda self: 0}, "reset(self, *, seed=None, options=None) must return"),
        ({"reset": lambda self, **options: 0}, "must return (observation, info)"),
        ({"reset": lambda self, **options: np.array([0, 1])}, "must return (observation, info)"),
        ({"step": lambda self, action: (0, None, False, False, {})}, "a reward of None"),
    ],
)
def test_the_old_gym_interface(methods, named, register, tmp_path):
    assert named in refusal(register(type("Old", (Shows,), methods)), tmp_path)


def test_an_environment_of_another_library(register, tmp_path):
    assert "gymnasium.Env" in refusal(register(lambda: object()), tmp_path)


class MissionSpace(spaces.Space):
    """As in MiniGrid."""


class Side(enum.Enum):
    LEFT = 1


@pytest.mark.parametrize(
    ("space", "named"),
    [
        (spaces.Dict(image=BYTES, mission=MissionSpace()), "MissionSpace, which has no fixed len"),
        (spaces.Dict({Side.LEFT: BYTES}), "the key <Side.LEFT: 1>"),
        (spaces.Tuple([spaces.Text(3)]), "before Gymnasium 1.4"),
    ],
)
def test_a_space_that_cannot_be_coded_or_stored(space, named, register, tmp_path, monkeypatch):
    monkeypatch.setattr(gym, "__version__", "1.1.1")
    assert named in refusal(register(Shows, space=space), tmp_path)


class Joint(enum.IntEnum):
    KNEE = 1


@pytest.mark.parametrize(
    "key", [Joint.KNEE, np.int64(3), np.str_("a"), ("arm", np.int8(0))], ids=repr
)
def test_other_keys_survive_the_run_folder(key, register, tmp_path):
    value = {key: np.array([0, 1], np.uint8)}
    env_id = register(Shows, space=spaces.Dict({key: BYTES}), value=value)
    train(env_id, out=tmp_path, **{**QUICK, "steps": 5})
    assert evaluate(tmp_path, 1)["off"] == [0]
    assert load_policy(tmp_path)(value) in (0, 1)


@pytest.mark.parametrize("kind", [ValueError, TypeError, FileNotFoundError, ModuleNotFoundError])
@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_an_error_in_the_users_own_code_keeps_its_traceback(kind, method, register, tmp_path):
    def broken(self, *args, **options):
        raise kind("operands could not be broadcast together")

    env_id = register(type("Broken", (Shows,), {method: broken}))
    with pytest.raises(kind, match="operands"):
        main(["train", env_id, "--env-option", "value=1", "--steps", "5", "--out", str(tmp_path)])


@pytest.mark.parametrize(
    ("code", "kind"), [("int('x')", ValueError), ("import absent", ImportError)]
)
def test_so_does_an_error_in_the_users_module(code, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "broken.py").write_text(code)
    with pytest.raises(kind):
        main(["train", "broken:Own-v0", "--out", "run"])
