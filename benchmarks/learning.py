"""What each agent's exported policy scores with the default settings. Prints a Markdown table."""

from itertools import islice

import numpy as np
from runs import new_pool, run

from gluon_noisy.agents.environments import make_env, play
from gluon_noisy.agents.settings import Settings

AGENTS = ("dqn", "dueling", "a3c")
TASKS = [
    ("MinAtar/Breakout-v1", AGENTS[:1], 1),
    ("CartPole-v1", AGENTS, 10),
    ("Acrobot-v1", AGENTS, 3),
    ("MountainCar-v0", AGENTS, 3),
]
EPISODES = 100


def random_return(env_id: str) -> float:
    env = make_env(env_id)
    env.action_space.seed(0)
    steps = play(env, lambda _: env.action_space.sample(), 0, Settings(env_id))
    returns = (step.episode_return for step in steps if step.episode_return is not None)
    return np.mean(list(islice(returns, EPISODES)))


if __name__ == "__main__":
    print(
        "| Task (random play) | Agent | Mean return, by seed | Longest run, s |\n|---|---|---|--:|"
    )
    with new_pool() as pool:
        jobs = [
            (
                env_id,
                agent,
                [pool.submit(run, env_id, EPISODES, agent=agent, seed=s) for s in range(seeds)],
            )
            for env_id, agents, seeds in TASKS
            for agent in agents
        ]
        baselines = {env_id: random_return(env_id) for env_id, _, _ in TASKS}
        for env_id, agent, futures in jobs:
            results = [future.result() for future in futures]
            returns = ", ".join(f"{x.policy_return:.1f}".removesuffix(".0") for x in results)
            task, seconds = f"{env_id} ({baselines[env_id]:.1f})", max(x.seconds for x in results)
            print(f"| {task} | {agent} | {returns} | {seconds:.0f} |", flush=True)
