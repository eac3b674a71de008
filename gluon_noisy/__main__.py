"""The ``gluon-noisy`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from statistics import mean, pstdev


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gluon-noisy", description="Train NoisyNet agents.")
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train an agent", argument_default=argparse.SUPPRESS)
    train.add_argument("env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1")
    train.add_argument("--agent", choices=["dqn", "dueling", "a3c"], help="default: dqn")
    train.add_argument(
        "--exploration",
        choices=["noisy", "paper", "classic"],
        help="noisy (the default), the paper's own use of noise, or the classic twin with none",
    )
    train.add_argument(
        "--noise-per",
        choices=["span", "action", "episode"],
        help="how long dqn and dueling act under one draw of noise; "
        "default: a random span, or one action with --exploration paper",
    )
    train.add_argument("--steps", type=int, metavar="N", help="environment steps")
    train.add_argument("--seed", type=int, metavar="S", help="default: 0")
    train.add_argument("--device", metavar="cpu|gpu:0", help="default: cpu")
    train.add_argument("--out", required=True, metavar="DIR", help="a new folder for the run")

    evaluate = commands.add_parser(
        "evaluate", help="score a run's best policy", argument_default=argparse.SUPPRESS
    )
    evaluate.add_argument("folder", metavar="DIR")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="default: 100")
    evaluate.add_argument("--seed", type=int, metavar="S", help="default: 0")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    try:
        from . import agents

        if command == "train":
            best = agents.train(**options)
            print(f"Best evaluation return {best:.2f}. The run is in {options['out']}")
        else:
            for noise, returns in agents.evaluate(**options).items():
                summary = f"{mean(returns):.2f} (sd {pstdev(returns):.2f}, {len(returns)} episodes)"
                print(f"noise {noise}: mean return {summary}")
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"gluon-noisy: {error}")
    except KeyboardInterrupt:
        kept = f"; what was learned is in {options['out']}" if command == "train" else ""
        print(f"gluon-noisy: interrupted{kept}", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
