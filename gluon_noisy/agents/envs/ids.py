"""Ids of the form ``module:Name-v0``, where the module registers the environment."""

from __future__ import annotations

import importlib
import os
import re
import sys

from ..settings import HOW_TO_REGISTER


def module_of(env_id: str) -> str | None:
    module, colon, _ = env_id.partition(":")
    if not colon:
        return None
    if not _is_module_name(module):
        raise ValueError(f"{env_id!r} is not an id. {HOW_TO_REGISTER}")
    return module


def import_users_module(module: str) -> None:
    """The current folder comes first for this module, and last for any that it imports later."""
    if not _is_module_name(module):
        raise ValueError(f"{module!r} is not the name of a module. {HOW_TO_REGISTER}")
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it was found, but one of its own imports was not
        raise ImportError(
            f"cannot import {module!r} from {folder}: {error}. {HOW_TO_REGISTER}"
        ) from error
    finally:
        sys.path.remove(folder)
        sys.path.append(folder)


def _is_module_name(name: str) -> bool:
    # A file such as my-env.py can be imported by name, though not by an import statement.
    return re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) is not None
