"""The commands of `lockstep` that need no Trainer."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from lockstep.datasets import importing
from lockstep.datasets.errors import Refused


class Tool(NamedTuple):
    module: str
    function: str
    usage: str
    help: str

    def run(self, name: str, arguments: Sequence[str], options: dict[str, Any]) -> None:
        """With `options`, those are what the arguments say."""
        function = getattr(importing.quickly(f"lockstep.{self.module}"), self.function)
        words = [] if options else [word.removeprefix("dir=") if self.usage == "DIR" else word for word in arguments]
        try:
            inspect.signature(function).bind(*words)
        except TypeError:
            raise Refused(f"usage: lockstep {name} {self.usage}") from None
        function(*words, **options)


TOOLS = {
    "show": Tool("controlling", "show", "DIR", "say how a run or a sweep stands, or each one in a folder"),
    "stop": Tool("controlling", "stop", "DIR", "have a run, a sweep or a stage save and end"),
    "report": Tool(
        "reporting", "report_command", "DIR [DIR ...] [out=FILE]", "write one HTML page about runs or a sweep"
    ),
    "check": Tool(
        "cluster.inspection",
        "check_cluster",
        "[cluster.yaml] [dir=DIR] [workers=N]",
        "test the cluster's nodes, storage and network",
    ),
    "submit": Tool(
        "submitting", "submit", "cluster.yaml run.py [name=value ...]", "send the project to the head, and run it there"
    ),
}
