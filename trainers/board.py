"""The history, the usage and the media again, as TensorBoard reads them."""

import io
import json
import re
import textwrap
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from lockstep.trainers import history
from lockstep.trainers.events import Shown
from lockstep.trainers.storage import Folder, writing

_SUFFIX = ".lockstep"


def write_hparams(run: Folder, values: Mapping[str, Any]) -> None:
    """Puts a trial on the HParams page, where those with equal values are averaged."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    shown = {name: v if isinstance(v, bool | int | float | str) else json.dumps(v) for name, v in values.items()}
    file = io.BytesIO()
    RecordWriter(file).write(Event(wall_time=time.time(), summary=hparams_pb(shown)).SerializeToString())
    # TensorBoard follows only the last file by name.
    (run / "tensorboard").write("events.out.tfevents.0.hparams", file.getvalue())


class Board:
    """Each start replaces the event file with one made from the history and media/, so they cannot disagree."""

    def __init__(self, run: Folder, last_step: int) -> None:
        """Drop the media of steps after `last_step`."""
        self._folder, self._media = run / "tensorboard", run / "media"
        for name in self._folder.entries():
            if name.endswith(_SUFFIX):
                self._folder.delete(name)
        self._records = RecordWriter(self._folder.stream(f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for row in history.as_rows(history.read(run)):
            self.add(row)
        for row in history.as_rows(history.read(run, history.USAGE)):
            if row.step <= last_step:
                self.add(row)
        for file in self._media.entries():
            if match := re.fullmatch(r"(\d{9,})-(.*)\.(png|wav|txt)", file):
                if int(match[1]) > last_step:
                    self._media.delete(file)
                else:
                    self._add_medium(Shown(int(match[1]), unquote(match[2]), match[3], self._media.read(file)))

    def show(self, shown: Shown) -> None:
        name = quote(shown.name, safe=" ", errors="replace")[:200]
        self._media.write(f"{shown.step:09d}-{name}.{shown.suffix}", shown.data)
        self._add_medium(shown)

    def add(self, row: history.Row) -> None:
        event = Event(wall_time=row.time, step=row.step)
        event.summary.value.add(tag=f"{row.split}/{row.name}", simple_value=row.value)
        self._write(event)

    def close(self) -> None:
        with writing(str(self._folder)):
            self._records.close()

    def _add_medium(self, shown: Shown) -> None:
        event = Event(wall_time=time.time(), step=shown.step)
        value = event.summary.value.add(tag=shown.name)
        if shown.suffix == "png":
            value.image.encoded_image_string = shown.data
            value.image.width, value.image.height = (int.from_bytes(shown.data[at : at + 4]) for at in (16, 20))
        elif shown.suffix == "wav":
            value.audio.encoded_audio_string, value.audio.content_type = shown.data, "audio/wav"
        else:
            value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", DT_STRING
            # Indented, Markdown leaves it as it is.
            value.tensor.string_val.append(textwrap.indent(shown.data.decode(), "    ", lambda _: True).encode())
        self._write(event)

    def _write(self, event: Event) -> None:
        with writing(str(self._folder)):
            self._records.write(event.SerializeToString())
