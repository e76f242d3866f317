import re
import sys
from pathlib import Path

import pytest
from scripts import ROOT, Script, write

import lockstep as ls
from lockstep.trainers.options import OPTIONS
from lockstep.trainers.sweeps.settings import SETTINGS
from lockstep.trainers.trainer import Trainer, trainer_fields

EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code):
    assert "Warning" not in Script(write("example.py", code)).finish()


def test_every_setting_of_a_sweep_has_a_row():
    section = (ROOT / "docs/sweeps.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == list(SETTINGS)


@pytest.mark.parametrize(("page", "names"), [("trainer.md", trainer_fields(Trainer)), ("running.md", OPTIONS)])
def test_every_field_and_option_has_a_row(page, names):
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert rows == list(names)


def test_the_job_file_runs():
    write("job.yaml", re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/job-files.md").read_text(), re.DOTALL)[0])
    write("points.csv", "a,b,side\n" + "".join(f"{i},{i % 7},{i < 50}\n" for i in range(100)))
    Script(Path(sys.executable).with_name("lockstep"), "train", "job.yaml", "optimizer.weight_decay=0").finish()
    assert ls.Run("runs/points").metrics["accuracy"] > 0.9
