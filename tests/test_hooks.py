import io
import wave
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from PIL import Image
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, shown, stop_and_resume, values

import lockstep as ls


class Diary(ls.Hook):
    """Counts its calls, and logs the counts."""

    def __init__(self):
        self.counts = dict.fromkeys(["steps", "epochs", "logs"], 0)
        self.batches = 0
        self.losses = defaultdict(list)
        self.client = object()  # Which a checkpoint cannot hold.

    def after_step(self, now, batch, outputs):
        self.counts["steps"] += 1
        now.model(batch["x"])  # Batch norm must not remember it.
        now.model.eval()  # Nor may this last.
        self.losses[now.epoch].append(float(outputs["loss"]))
        if now.step % 4 == 0:
            now.log("gradient", now.model[-1].weight.grad.norm())
            now.log("first_loss", outputs["loss"])

    def after_epoch(self, now):
        self.counts["epochs"] += 1

    def after_log(self, now, split, values):
        self.counts["logs"] += split == "val"

    def after_eval_batch(self, now, split, batch, outputs):
        if batch["id"][0] == 0:
            self.batches += 1
            now.log("rows/#1", ls.Text(f"# <b>{len(outputs['accuracy'])}</b>\n![x](y)"))

    def after_evaluation(self, now, metrics):
        assert not now.model.training
        now.log("count", {**self.counts, "batches": self.batches, "loss": metrics["loss"]})
        now.log("noise", ls.Image(torch.rand(5, 1, 4, 6)))
        now.log("beep", ls.Audio(torch.linspace(-2, 2, 800), 8000))


class Watched(Everything):
    def build_hooks(self):
        return [Diary()]


def test_hooks_are_called_and_leave_the_result_as_it_is(fit_on_three):
    run = fit_here(Watched())
    assert_close(run.latest.weights(), fit_here(Everything()).latest.weights(), 0)
    last = {name: values(run, "hooks", f"count_{name}")[-1] for name in ("steps", "epochs", "logs", "batches", "loss")}
    assert last == {
        "steps": (15, 15),
        "epochs": (15, 3),
        "logs": (15, 2),
        "batches": (15, 3),
        "loss": (15, run.metrics["loss"]),
    }
    assert [step for step, _ in values(run, "hooks", "gradient")] == [4, 8, 12]
    assert_same_run(fit_on_three(Watched()), run, 1e-10)


@pytest.mark.parametrize(("step", "evaluating"), [(7, False), (9, False), (10, True)])
def test_hooks_state_and_media_survive_a_stop(step, evaluating):
    run = stop_and_resume(Watched, step, evaluating=evaluating)
    assert_same_run(run, fit_here(Watched()))
    pictures, sounds, texts = (
        shown(run, "images")["noise"],
        shown(run, "audio")["beep"],
        shown(run, "tensors")["rows/#1"],
    )
    assert [[event.step for event in events] for events in (pictures, sounds, texts)] == [[5, 10, 15]] * 3
    assert Image.open(io.BytesIO(pictures[0].encoded_image_string)).size == (18, 8)
    with wave.open(io.BytesIO(sounds[0].encoded_audio_string)) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (8000, 800)


def test_text_is_shown_as_text():
    from tensorboard.plugin_util import markdown_to_safe_html

    [text] = shown(fit_here(Watched(train_for="1ep")), "tensors")["rows/#1"][0].tensor_proto.string_val
    assert markdown_to_safe_html(text) == "<pre><code># &lt;b&gt;4&lt;/b&gt;\n![x](y)\n</code></pre>"


def test_the_checkpoint_hook_gets_each_whole_checkpoint(fit_on_three):
    class Upload(ls.Hook):
        def __init__(self):
            self.steps = []

        def after_checkpoint(self, now, path):
            assert (Path(path) / "manifest.json").exists()
            self.steps.append(now.step)

        def after_training(self, now):
            Path("uploaded").write_text(str(self.steps))

    class Uploading(Toy):
        def build_hooks(self):
            return [Upload()]

    fit_on_three(Uploading(train_for="2ep"), dir="r")
    fit_on_three(Uploading(), dir="r")
    assert Path("uploaded").read_text() == "[5, 10, 15]"


def test_a_failing_hook_loses_no_training_and_may_be_removed():
    class Faulty(ls.Hook):
        def after_evaluation(self, now, metrics):
            now.log("x", "text")

    with pytest.raises(ls.Refused, match="Cannot log a str"):
        fit_here(type("Hooked", (Toy,), {"build_hooks": lambda _: [Faulty()]})(), dir="r")
    assert ls.Run("r").latest.step == 5
    assert_same_run(fit_here(Toy(), dir="r"), fit_here(Toy()))


def test_a_misspelt_moment_is_refused():
    hook = type("Late", (ls.Hook,), {"on_epoch_end": lambda *_: None})()
    with pytest.raises(ls.Refused, match=r"Late\.on_epoch_end would never be called"):
        fit_here(type("Hooked", (Toy,), {"build_hooks": lambda _: [hook]})())
