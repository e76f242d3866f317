"""Sorts the command line of a sweep, and a job file's `sweep` section, into the space and the settings."""

from collections.abc import Mapping
from typing import Any

from lockstep.cluster.sweeps import notation
from lockstep.datasets.errors import Refused
from lockstep.trainers.fields import Field
from lockstep.trainers.sweeps.settings import SETTINGS


def sort(
    section: Any, arguments: list[str], fields: Mapping[str, Field]
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The space, the settings of the section, and the arguments that give one value. Arguments win."""
    if not isinstance(section, dict):
        raise Refused("sweep in a job file is a mapping, with a range or a list for each field, and trials.")
    space: dict[str, Any] = {}
    preset: dict[str, Any] = {"repeat": {}}
    for name, value in notation.flat(section):
        if name.startswith("repeat."):
            preset["repeat"][name.removeprefix("repeat.")] = value
        elif name in SETTINGS:
            preset[name] = SETTINGS[name].parse(value) if isinstance(value, str) else value
        else:
            space[name] = value
    single = []
    for argument in arguments:
        name, _, text = argument.partition("=")
        whole = name.partition(".")[0]
        if whole in fields and whole in SETTINGS:
            raise Refused(f"{whole} is both a field and a setting of sweep. Set the field in a job file, or rename it.")
        if name == "workers" and "," in text:
            raise Refused("A sweep varies only fields. Give one number of workers for all trials.")
        for given in (space, preset["repeat"] if isinstance(preset["repeat"], dict) else {}):
            given.pop(name, None)
        if whole in fields and (axis := notation.parse(text, fields.get(name, Field(name, Any, None)))):
            space[name] = axis
        else:
            single.append(argument)
    return space, preset, single
