"""A user's scores are the real ones, or the run stops and says what to write."""

import math
import sys
from pathlib import Path

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from support import CPU, ROOT, assert_same_run, task_of
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy

import bsbench
from bsbench.errors import InputError
from bsbench.seeds import derive_seed, seed_all
from bsbench.tasks.user_scores import Scorer

MINE = """
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as binary, cross_entropy
from torch.utils.data import TensorDataset

class Rare:
    def datasets(self):
        def split(count):
            labels = (torch.arange(count) >= 0.8 * count).float()
            return TensorDataset(torch.randn(count, 3) + labels[:, None], labels)
        return {"train": split(400), "test": split(201)}

    def model(self):
        return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))

    def loss(self, model, batch):
        return binary(model(batch[0]), batch[1])

class Whole(Rare):
    def outputs(self, model, batch):
        return model(batch[0]), batch[1]

    def score(self, logits, labels):
        auc = roc_auc_score(labels, logits)
        in_order = float((labels.diff() >= 0).all())
        return {"auc": auc, "f1": f1_score(labels, logits > 0), "sorted": in_order}

class ByBatch(Rare):
    def __init__(self, which):
        self.name = which

    def metrics(self, model, batch):
        logits, labels = model(batch[0]), batch[1]
        return {self.name: {
            "f1": lambda: f1_score(labels, logits > 0, zero_division=0),
            "auc": lambda: roc_auc_score(labels, logits),
            "rmse": lambda: (logits - labels).square().mean().sqrt(),
            "recall": lambda: ((logits[labels == 1] > 0).float().mean(), labels.sum()),
        }[self.name]()}

class Noisy(Rare):
    def __init__(self, reduction):
        self.reduction = reduction

    def loss(self, model, batch):
        noisy = batch[0] + torch.randn_like(batch[0])
        return binary(model(noisy), batch[1], reduction=self.reduction)

class Padded:
    def datasets(self):
        def split(count):
            tokens = (torch.arange(13) + torch.randint(5, (count, 1))) % 5
            tokens[: count // 2] = torch.randint(5, (count // 2, 13))
            targets = tokens[:, 1:].clone()
            targets[: count // 2, 2:] = -100
            targets[: count // 8] = -100
            return TensorDataset(tokens[:, :-1], targets)
        return {"train": split(64), "test": split(41)}

    def model(self):
        return nn.Embedding(5, 5)

    def loss(self, model, batch):
        losses = cross_entropy(model(batch[0]).mT, batch[1], reduction="none")
        return losses.sum() / (batch[1] != -100).sum()

class FromZero(Rare):
    def model(self):
        return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)).apply(self.zero)

    def zero(self, module):
        for weight in module.parameters():
            weight.data.zero_()

    def metrics(self, model, batch):
        return {"error": (model(batch[0]).abs() - 0.7).relu().max()}

class Counted(Padded):
    def loss(self, model, batch):
        return super().loss(model, batch), (batch[1] != -100).sum()

    def metrics(self, model, batch):
        return {"perplexity": self.loss(model, batch)[0].exp()}

class Slope:
    def datasets(self):
        return {name: TensorDataset(torch.rand(64, 1)) for name in ("train", "test")}

    def model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - 3).square().mean()
"""
SHORT = (
    "optimizer=adam optimizer.lr=0.1 trainer.steps=20 trainer.eval_every=10 trainer.batch_size=16"
)


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE)


def on_test_split(run, line):
    inputs, targets = task_of(line).loaded.datasets["test"].tensors
    return bsbench.load_model(run.path)(inputs).detach(), targets


@pytest.mark.parametrize("way", ["", "trainer.accumulate=16", "trainer.devices=2"])
def test_a_mean_over_tokens_is_exact_in_pieces_and_ranks(bench, way):
    line = f"task=mine.Counted {SHORT} optimizer=sgd optimizer.lr=3"
    run = bench.train(f"{line} {way}")
    logits, targets = on_test_split(run, line)
    loss = cross_entropy(logits.mT, targets).item()
    assert run.summary["test_loss"] == pytest.approx(loss)
    assert run.summary["test_perplexity"] == pytest.approx(math.exp(loss))
    torch.testing.assert_close(run.checkpoint["model"], bench.train(line).checkpoint["model"])


@pytest.mark.parametrize("optimizer", ["sgd optimizer.lr=1 scheduler=constant", "mpr+"])
def test_the_gradient_is_that_of_the_mean_over_tokens(bench, optimizer):
    line = f"task=mine.Counted optimizer={optimizer} trainer.accumulate=4 trainer.batch_size=64"
    run = bench.train(f"{line} trainer.steps=1")
    seed_all(derive_seed(0, "weights"))
    model = torch.nn.Embedding(5, 5)
    inputs, targets = task_of(line).loaded.datasets["train"].tensors
    start = cross_entropy(model(inputs).mT, targets)
    start.backward()
    rate = run.summary["lr"]
    expected = model.weight - rate * model.weight.grad
    torch.testing.assert_close(run.checkpoint["model"]["weight"], expected.detach())
    assert run.summary["start_loss"] == pytest.approx(start.item())


@pytest.mark.parametrize("way", ["trainer.accumulate=3", "trainer.devices=2 trainer.batch_size=10"])
def test_outputs_are_joined_over_the_whole_split_in_order(bench, way):
    run = bench.train(f"task=mine.Whole {SHORT} {way}")
    logits, labels = on_test_split(run, "task=mine.Whole")
    assert run.summary["test_auc"] == pytest.approx(roc_auc_score(labels, logits))
    assert run.summary["test_f1"] == pytest.approx(f1_score(labels, logits > 0))
    assert run.summary["test_sorted"] == 1
    assert (run.summary["metric"], run.summary["higher_is_better"]) == ("auc", True)


def test_a_metric_may_have_a_count(bench):
    line = f"task=mine.ByBatch +task.which=recall {SHORT}"
    run = bench.train(line)
    logits, labels = on_test_split(run, line)
    assert run.summary["test_recall"] == pytest.approx((logits[labels == 1] > 0).float().mean())


@pytest.mark.parametrize(
    "task, advice",
    [
        ("ByBatch +task.which=f1 trainer.batch_size=64", "def outputs(self, model, batch):"),
        ("ByBatch +task.which=auc", 'return {"auc": ...}'),
        ("ByBatch +task.which=rmse", "def score("),
        ("ByBatch +task.which=rmse trainer.batch_size=1", "def score("),
        ("Padded", "return loss, (targets != -100).sum()"),
        ("Noisy +task.reduction=sum", "If it is a sum, divide it"),
    ],
)
def test_a_score_that_is_no_mean_stops_before_training(bench, task, advice):
    result = bench(f"train {SHORT} task=mine.{task}")
    assert result.status == 2 and advice in result.err
    assert not list(Path().rglob("metrics.csv"))


def test_a_wrong_mean_that_untrained_weights_hide_gives_no_result(bench):
    result = bench(f"train {SHORT} task=mine.FromZero")
    assert result.status == 2 and "not a mean over examples" in result.err


@pytest.mark.parametrize("seed", range(5))
def test_a_loss_with_its_own_randomness_runs(bench, seed):
    run = bench.train(f"task=mine.Noisy +task.reduction=mean {SHORT} seed={seed}")
    assert run.summary["status"] == "finished"


def test_a_loss_may_differentiate_its_input_and_fall_to_rounding_error(bench):
    run = bench.train("task=mine.Slope optimizer=sgd optimizer.lr=0.3 trainer.steps=40")
    assert run.checkpoint["model"]["weight"].item() == pytest.approx(3)
    assert run.summary["test_loss"] < 1e-9


def direction(name, **stated):
    return Scorer(type("Task", (), stated)(), "mine.Task", CPU).metric(name).higher_is_better


def test_a_direction_is_stated_or_certain_or_asked_for():
    higher = ["IoU", "mean_iou", "dice", "PSNR", "bleu4", "recall@5", "top5", "f1_macro", "acc"]
    lower = ["mae", "dice_loss", "top5_error", "error_rate", "val_ppl", "WER"]
    assert all(map(direction, higher)) and not any(map(direction, lower))
    assert direction("mae", higher_is_better=True) and not direction("x", higher_is_better=False)
    for name in "quality", "neg_mse", "accuracy_drop", "one_minus_dice", "score":
        with pytest.raises(InputError, match="higher_is_better = True"):
            direction(name)


def test_the_language_model_example_has_the_perplexity_of_a_hand_computation(
    bench, write_code, cut
):
    import transformers  # noqa: PLC0415 (it takes seconds)

    words = ["<end>", *"abcdefg"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>"
    ).save_pretrained("tiny")
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    lines = ["a b c d e f g a b c d e f g", "g", "c a", "a b c d e f g", "f"] * 2 + ["b"]
    Path("text").mkdir()
    for name in "train", "valid", "test":
        Path(f"text/{name}.txt").write_text("\n".join(lines))
    write_code(language_model=(ROOT / "examples/language_model.py").read_text())

    line = "task=language_model.FineTune +task.folder=text +task.pretrained=tiny optimizer=adamw"
    line += " optimizer.lr=0.01 trainer.steps=30 trainer.eval_every=15 trainer.batch_size=4"
    run = bench.train(line)
    model, surprises = bsbench.load_model(run.path), []
    for text in lines:  # one at a time, so nothing is padded
        tokens = [0, *map(words.index, text.split()), 0]
        chances = model(torch.tensor([tokens])).logits[0].softmax(1).tolist()
        surprises += [-math.log(chances[at][token]) for at, token in enumerate(tokens[1:])]
    by_hand = math.exp(sum(surprises) / len(surprises))
    assert run.summary["test_perplexity"] == pytest.approx(by_hand, rel=1e-5) and by_hand < 4
    cut(line, 1, "cut")
    assert "Resuming after" in bench(f"train {line} output_dir=cut").err
    assert_same_run(bench.train(line, "cut"), run)


def test_checking_a_slow_model_is_no_stall_and_scores_with_counts_are_not_checked(
    bench, write_code
):
    write_code(
        slow="""
import time, torch

class Task:
    passes = 0
    def __init__(self, counts): self.counts = counts
    def datasets(self): return {"train": list(torch.randn(8, 2)), "test": list(torch.randn(8, 2))}
    def model(self): return torch.nn.Linear(2, 1)
    def loss(self, model, batch):
        time.sleep(0.02)
        Task.passes += 1
        mean = model(batch).square().mean()
        return (mean, len(batch)) if self.counts else mean
"""
    )
    line = "task=slow.Task optimizer=sgd trainer.steps=1 trainer.batch_size=8 trainer.workers=0"
    assert bench.train(f"{line} +task.counts=true") and sys.modules["slow"].Task.passes < 15
    result = bench.in_new_process(f"train {line} +task.counts=false trainer.stall_seconds=0.5")
    assert result.status == 0, result
