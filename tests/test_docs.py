import re

import pytest
from scripts import ROOT, Script, write

from lockstep.trainers.options import OPTIONS
from lockstep.trainers.trainer import Trainer, trainer_fields

EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code):
    assert "Warning" not in Script(write("example.py", code)).finish()


@pytest.mark.parametrize(("page", "names"), [("trainer.md", trainer_fields(Trainer)), ("running.md", OPTIONS)])
def test_every_field_and_option_has_a_row(page, names):
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert rows == list(names)
