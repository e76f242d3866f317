import dataclasses
import enum
import math
import subprocess
import sys
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import pydantic
import pytest
import torch
from toys import Toy, fit_here

import lockstep as ls
from lockstep.trainers.fields import recorded


class Rich(Toy):
    """Has fields of many types."""

    sizes: tuple[int, ...] = (1, 2)
    kind: Annotated[Literal["a", "b"], "which kind"] = "a"
    limit: int | None = 3
    label: str = "x"
    folder: Path = Path("here")
    dtype: torch.dtype = torch.float32
    CONSTANT: ClassVar[int] = 1
    train_for = "1step"


@pytest.fixture
def main(monkeypatch, capsys):
    def call(*arguments, status=0, trainer=Rich):
        monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        try:
            ls.main(trainer, device="cpu")
            assert status == 0
        except SystemExit as exit:
            assert exit.code == status
        return "".join(capsys.readouterr())

    return call


def test_an_inherited_field_is_overridden_with_or_without_an_annotation():
    class Bare(Toy):
        lr = 3e-4

    class Annotated(Toy):
        lr: float = 3e-4
        train_for: str = "2ep"

    assert Bare().lr == Annotated().lr == 3e-4
    assert fit_here(Bare(train_for="1step")).history.to_pylist()[2]["value"] == 3e-4
    with pytest.raises(ls.Refused, match="unit"):
        Annotated(train_for="2")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"__annotations__": {"workers": int}, "workers": 2}, "named like an option"),
        ({"keep": 2}, "named like an option"),
        ({"__annotations__": {"step": int}}, "named like a method"),
        ({"progress": 1}, "named like a method"),
        ({"clip": lambda self: 1}, "named like a field"),
        ({"batchsize": 1}, "Did you mean 'batch_size'"),
    ],
)
def test_a_clashing_or_misspelt_name_fails_at_class_definition(body, message):
    with pytest.raises(ls.Refused, match=message):
        type("Bad", (Toy,), body)


def test_bad_names_and_values_in_python():
    with pytest.raises(ls.Refused, match="Did you mean 'dropout'"):
        Toy(droput=0.1)
    with pytest.raises(ls.Refused, match="is an option"):
        Toy(workers=2)
    with pytest.raises(ls.Refused, match="Did you mean 'workers'"):
        ls.fit(Toy(), worker=2)
    with pytest.raises(ls.Refused, match="the class Toy"):
        ls.fit(Toy)
    trainer = Toy()
    trainer.train_for = 5
    with pytest.raises(ls.Refused, match="train_for=5"):
        ls.fit(trainer)
    assert not Path("runs").exists()


def test_overrides_take_each_field_s_type(main):
    main("dir=r", "lr=3e-4", "sizes=4,5", "kind=b", "limit=none", "label=007", "norm=true", "description=a=b [x]")
    fields = ls.Run("r").fields
    assert [fields[name] for name in ("lr", "sizes", "kind", "limit")] == [3e-4, [4, 5], "b", None]
    assert [fields[name] for name in ("label", "norm", "description")] == ["007", True, "a=b [x]"]
    assert (fields["folder"], fields["dtype"]) == ("here", "torch.float32")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("lrr=1", "Did you mean 'lr'"),
        ("wokers=2", "Did you mean 'workers'"),
        ("lr=fast", "lr='fast' is not valid"),
        ("lr=nan", "finite"),
        ("lr=true", "number"),
        ("batch_size=0", "greater than 0"),
        ("batch_size=1.5", "integer"),
        ("train_for=10", "'10ep'"),
        ("train_for=10min", "'10ep'"),
        ("train_for=0ep", "more than zero"),
        ("monitor=accuracy", "'loss:min'"),
        ("monitor=tset/loss:min", "'tset'"),
        ("kind=c", "'a' or 'b'"),
        ("workers=3..2", "least to most"),
        ("workers=0", "at least one"),
        ("workers=999", "workers=999 cannot be met"),
        ("--batch-size=4", "like batch_size=4"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(main, argument, message):
    output = main("dir=r", argument, status=2)
    assert message in output
    assert output.count("\n") == 1
    assert not Path("r").exists()


def test_a_batch_too_small_for_the_workers(main):
    assert "batch_size=1 cannot be split over 2 workers" in main("batch_size=1", "workers=2", status=2)


def test_help_lists_every_field_and_option(main):
    output = main("--help")
    for expected in ("many types", "kind=a", "which kind", "lr=0.02", "train_rows=50", "device=cpu", "keep=3"):
        assert expected in output
    assert "CONSTANT" not in output


def test_a_field_with_no_default(main):
    class Needy(Toy):
        path: str

    assert "path=(required)" in main("--help", trainer=Needy)
    assert "'path' has no default" in main(trainer=Needy, status=2)


def test_defining_a_trainer_and_reading_a_run_import_neither_ray_nor_torch():
    run = fit_here(Toy(), dir="r")
    code = (
        "import sys, lockstep as ls; ls.Trainer, ls.main; run = ls.Run('r');"
        "print(run.status, run.best.step, run.metrics, {'ray', 'torch'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == f"finished {run.best.step} {run.metrics} set()\n"


@dataclasses.dataclass
class Shape:
    depth: int = 1
    tags: frozenset[str] = frozenset("cab")


class Limits(pydantic.BaseModel):
    top: float = math.nan


class Activation(enum.Enum):
    relu = 1
    gelu = 2


def test_structured_fields_are_parsed_recorded_and_resumed(main):
    class Structured(Toy):
        shape: Shape = Shape()
        limits: Limits = Limits()
        activation: Activation = Activation.relu
        _typed_only: NotImported  # noqa: F821

    for _ in range(2):
        main("dir=r", 'shape={"depth": 3}', "activation=gelu", trainer=Structured)
    fields = ls.Run("r").fields
    assert (fields["shape"], fields["limits"]) == ({"depth": 3, "tags": ["a", "b", "c"]}, {"top": "nan"})
    assert fields["activation"] == 2


def test_values_that_print_alike_are_recorded_apart():
    long = torch.zeros(2000)
    other = long.index_fill(0, torch.tensor(1000), 1)
    assert recorded("x", long) == recorded("x", long.clone()) != recorded("x", other)
    losses = [torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight)) for weight in (1.0, 9.0)]
    assert recorded("x", losses[0]) != recorded("x", losses[1])
    with pytest.raises(ls.Refused, match="a function with a name"):
        recorded("x", lambda: 1)


def test_a_mixin_is_checked_too():
    with pytest.raises(ls.Refused, match=r"Mixin\.workers is named like an option"):
        type("Mixed", (type("Mixin", (), {"workers": 4}), Toy), {})
