"""Fine-tune a Hugging Face language model on lines of text, in padded batches.

    pip install transformers
    cd examples
    bsbench train task=language_model.FineTune +task.folder=TEXT optimizer=adamw \
        optimizer.lr=5e-5 trainer.steps=200 trainer.batch_size=8

The folder TEXT holds train.txt, valid.txt and test.txt, with one document to a line.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

PADDING = -100  # a target that cross_entropy ignores


class FineTune:
    def __init__(
        self, folder: str, pretrained: str = "distilbert/distilgpt2", max_tokens: int = 128
    ) -> None:
        self.folder, self.pretrained, self.max_tokens = Path(folder), pretrained, max_tokens

    def datasets(self) -> dict[str, list[Tensor]]:
        tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        end = tokenizer.eos_token_id

        def documents(name: str) -> list[Tensor]:
            lines = (self.folder / name).read_text("utf-8-sig").splitlines()
            texts = [line.strip() for line in lines if line.strip()]
            encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
            return [torch.tensor([end, *ids, end][: self.max_tokens + 1]) for ids in encoded]

        files = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}
        return {split: documents(name) for split, name in files.items()}

    def collate(self, documents: list[Tensor]) -> Tensor:
        return pad_sequence(documents, batch_first=True, padding_value=PADDING)

    def model(self) -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(self.pretrained, dtype=torch.float32)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean over real tokens, with their count so that batches add up exactly."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        logits = model(inputs.clamp(min=0), attention_mask=inputs != PADDING).logits
        return cross_entropy(logits.flatten(0, 1), targets.flatten()), (targets != PADDING).sum()

    def metrics(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        """Return the batch's perplexity. bsbench takes a split's from the whole split's loss."""
        return {"perplexity": self.loss(model, batch)[0].exp()}
