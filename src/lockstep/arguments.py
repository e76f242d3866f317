"""The arguments of a Trainer's commands: read, checked, and listed by --help."""

import copy
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep import commands, sweep_arguments
from lockstep.commands import COMMANDS
from lockstep.datasets.errors import Refused, suggest
from lockstep.tools import TOOLS
from lockstep.trainers import dotted, synced
from lockstep.trainers.fields import REQUIRED, Field, fields_of, resolve, without_credentials
from lockstep.trainers.options import OPTIONS
from lockstep.trainers.trainer import Trainer, trainer_fields


def is_job_file(argument: str) -> bool:
    """As opposed to a value that ends in .yaml."""
    return argument.lower().endswith((".yaml", ".yml")) and ("=" not in argument or os.path.isfile(argument))


def obey(
    cls: type[Trainer] | None, defaults: Mapping[str, Any], stages: Callable[..., Any] | None, program: str
) -> None:
    """Run the command in `sys.argv`. With no class, a job file must name one."""
    is_on_head = synced.settle() is not None
    arguments = sys.argv[1:]
    name = arguments[0] if arguments and arguments[0] in COMMANDS else "train"
    own = fields_of(command := COMMANDS[name], command)
    rest = [argument for argument in arguments[name in arguments[:1] :] if argument not in ("--help", "-h")]
    if files := list(filter(is_job_file, rest)):
        cls, defaults = _with_files(cls, defaults, files, {a.partition("=")[0] for a in rest} - own.keys())
    if cls is None:
        raise Refused(
            f"Give a job file that names its trainer: lockstep {name} job.yaml. "
            f"The commands are {', '.join(COMMANDS | TOOLS)}."
        )
    if dataclasses.is_dataclass(cls):
        raise Refused(f"Remove @dataclass from {cls.__name__}: a Trainer takes its fields without it.")
    fields = trainer_fields(cls)
    if "--help" in arguments or "-h" in arguments:
        print(_help(program, name, cls, own, {"keep": 1, **defaults} if name == "sweep" else defaults))
        return
    defaults, rest = dict(defaults), [argument for argument in rest if argument not in files]
    section = {} if "sweep" in fields else defaults.pop("sweep", {})
    space, preset, rest = sweep_arguments.sort(section, rest, fields) if name == "sweep" else ({}, {}, rest)
    typed = parse(rest, fields | OPTIONS | own, defaults | preset)
    settings = resolve(own, preset | {key: typed.pop(key) for key in own.keys() & typed.keys()}, "argument")
    called = [program] if program == "lockstep" else sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
    single = [without_credentials(a) for a in rest if re.split("[.=]", a)[0] not in {*own, "dir"}]
    single += ["dir=none"] * bool(defaults.get("dir"))  # The usual one is then the sweep's.
    words = {"program": called, "names_train": program == "lockstep", "arguments": [*files, *single]}

    def how_to_resume(dir: str) -> str:
        if is_on_head:  # The command that was typed is on another machine.
            return f"run the same command again, with {shlex.quote(f'dir={dir}')}"
        kept = [argument for argument in arguments if not argument.startswith("dir=")]
        return "run: " + shlex.join([*called, *kept, f"dir={dir}"])

    command(**settings).run(commands.Job(cls, defaults, typed, stages, how_to_resume, space, words))


def _with_files(
    cls: type[Trainer] | None, defaults: Mapping[str, Any], files: list[str], typed: set[str]
) -> tuple[type[Trainer] | None, dict[str, Any]]:
    """A later file's settings replace an earlier one's."""
    from lockstep import job_files

    values = dict(defaults)
    for file in files:
        values |= job_files.read(file)
    sys.path[:0] = [
        folder
        for folder in dict.fromkeys([*(os.path.dirname(os.path.abspath(f)) for f in files), os.getcwd()])
        if folder not in sys.path
    ]
    if "trainer" in values:
        cls = dotted.find(named := values.pop("trainer"), "lockstep")
        if not (isinstance(cls, type) and issubclass(cls, Trainer)):
            raise Refused(f"trainer: {named} is not a subclass of ls.Trainer.")
    if cls:
        cls = job_files.with_named_parts(cls, values.keys() | typed)
        dotted.find_all(values)
        known = trainer_fields(cls) | OPTIONS
        for name in values.keys() - known.keys() - {"sweep"}:
            raise Refused(f"There is no field or option {name!r}, which the job file gives. {suggest(name, known)}")
        values |= {
            name: known[name].parse(text) for name, text in values.items() if str(text).lower() == "none" and text
        }
    return cls, values


def parse(arguments: Sequence[str], known: Mapping[str, Field], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of arguments like `lr=3e-4`."""
    values: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or name.startswith("-"):
            meant = name.lstrip("-").replace("-", "_")
            example = f"{meant}={text or 'VALUE'}" if meant in known else "lr=3e-4"
            raise Refused(
                f"{argument!r} is not of the form name=value, like {example}, nor a command in first place "
                f"({', '.join(COMMANDS)}). --help lists the names."
            )
        name, *keys = name.split(".")
        if name not in known:
            raise Refused(f"There is no field or option {name!r}. {suggest(name, known)}")
        if keys:
            whole = values.get(name, defaults.get(name, known[name].default))
            values[name] = _with_entry(copy.deepcopy(whole), keys, text, argument)
        else:
            values[name] = known[name].parse(text)
    return values


def _with_entry(whole: Any, keys: list[str], text: str, argument: str) -> Any:
    """For `model.width=64`."""
    from lockstep import job_files

    if not isinstance(whole, dict):
        raise Refused(f"{argument!r} sets an entry of {whole!r:.80}, which is not a mapping.")
    first, *rest = keys
    text = f"[{text}]" if "," in text and text[0] not in "[{'\"" else text
    whole[first] = (
        _with_entry(whole.get(first), rest, text, argument) if rest else job_files.parse(text, repr(argument))
    )
    return whole


def list_commands() -> str:
    """Their part of the help."""
    return "\n".join(["Commands:", *(f"  {name:<24}  {command.__doc__}" for name, command in COMMANDS.items())])


def _help(program: str, name: str, cls: type[Trainer], own: Mapping[str, Field], defaults: Mapping[str, Any]) -> str:
    def setting(field: Field) -> str:
        value = defaults.get(field.name, field.default)
        if field.name == "workers" and isinstance(value, tuple):
            value = "..".join(map(str, value))
        return f"{field.name}={'(required)' if value is REQUIRED else '' if value == () else value}"

    lines = [f"usage: {program} {'[COMMAND]' if name == 'train' else name} [job.yaml] [name=value ...]"]
    if cls.__doc__:
        lines += ["", cls.__doc__.strip()]
    lines += ["", list_commands()]
    groups = {
        f"{name} takes:": own,
        "Fields say what is learned:": trainer_fields(cls),
        "Options say where and how:": OPTIONS,
    }
    for title, group in groups.items():
        lines += ["", title, *(f"  {setting(field):<24}  {field.help}".rstrip() for field in group.values())] * bool(
            group
        )
    return "\n".join(lines)
