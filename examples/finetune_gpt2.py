"""Fine-tunes DistilGPT2 on paragraphs of different lengths, and measures its perplexity before and after."""

import math
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep as ls


class Finetune(ls.Sequence):
    text: Annotated[str | None, "a file with empty lines between paragraphs; Python's help topics if unset"] = None
    pretrained: Annotated[str, "the name or folder of a transformers model"] = "distilbert/distilgpt2"
    max_tokens: Annotated[int, "where a paragraph is cut"] = 128
    inputs = "input_ids"
    targets = "labels"
    train_for = "25step"
    batch_size = 16
    micro_batch = 4  # Four passes make a step, and every token weighs the same, however they fall.
    lr = 1e-4
    clip = 1.0
    first_eval = "0step"

    def build_data(self):
        text = Path(self.text).read_text(encoding="utf-8") if self.text else "\n\n".join(topics.values())
        # A repeated paragraph could land in both parts.
        paragraphs = sorted({" ".join(words) for part in re.split(r"\n\s*\n", text) if len(words := part.split()) > 9})
        tokenizer = self.tokenizer = AutoTokenizer.from_pretrained(self.pretrained)  # An export then has it too.

        def tokenize(row):
            tokens = tokenizer.encode(row["text"], add_special_tokens=False, verbose=False)
            tokens = [tokenizer.eos_token_id, *tokens, tokenizer.eos_token_id][: self.max_tokens + 1]
            return {"input_ids": tokens[:-1], "labels": tokens[1:]}

        return ls.data({"text": paragraphs}).map(tokenize).group_by_length("input_ids").split(val=0.05)

    def build_model(self):
        return AutoModelForCausalLM.from_pretrained(self.pretrained)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("3step").then(ls.schedules.linear())

    def summarize(self, split, results):
        return {"perplexity": math.exp(results["loss"])}


if __name__ == "__main__":
    ls.main(Finetune)
