"""Call a user's loss and metrics, and make sure that their means over a split are the real ones."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bsbench import interrupts
from bsbench.errors import InputError
from bsbench.runs.folder import Metric
from bsbench.seeds import aside
from bsbench.tasks.user_data import kind_of

MAXIMISED = (
    "acc|accuracy|auc|auroc|auprc|ap|map|f1|f1score|r2|top|precision|recall|sensitivity|"
    "specificity|mcc|iou|miou|jaccard|dice|psnr|ssim|bleu|rouge[l]?|ndcg|mrr|exact_match"
)
MINIMISED = (
    "loss|error|err|mae|mse|rmse|mape|nll|cross_entropy|perplexity|ppl|bpc|bpb|wer|cer|brier"
)
INVERTING = re.compile(r"neg|inv|minus|log_|reduction|drop|gap|gain", re.IGNORECASE)
PERPLEXITY = re.compile(r"perplexity|ppl", re.IGNORECASE)

# A score with randomness of its own must differ by so many standard errors, after so many repeats.
LOOKS = ((8, 2.5), (32, 6.0))
PAIR = "return its count too, as in `return loss, (targets != -100).sum()`"
WHOLE = """compute it from the whole split:

    def outputs(self, model, batch):
        return model(batch[0]), batch[1]

    def score(self, predictions, targets):
        return {{"{name}": ...}}"""


class Mean(NamedTuple):
    value: Tensor
    over: float | None  # a count, or None if it is a mean over the batch's examples


class Scorer:
    """This calls the scoring methods of a user's task, and checks what they return."""

    def __init__(self, task: Any, name: str, device: torch.device) -> None:
        self.task, self.name, self.device = task, name, device
        self.differentiating = set[str]()  # the methods that need autograd in evaluation too
        self.perplexities = set[str]()  # the metrics that are the exponential of the loss
        self.scales: dict[str, float] = {}  # the largest size of each score so far

    def means(self, model: Any, batch: Any) -> dict[str, Mean]:
        """Return a batch's means, the metrics first. Training skips those, to save a pass."""
        is_training = torch.is_grad_enabled()
        loss, count = self._split_pair("loss()", self._call("loss", model, batch))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"{self.name}.loss() must return the batch's mean as a tensor of one number, "
                f"not {kind_of(loss)}."
            )
        if is_training and count == 0:  # its mean is 0 / 0, and so may be its gradient
            loss = sum(weight.sum() for weight in model.parameters()) * 0
        elif is_training and not loss.requires_grad:
            raise InputError(f"{self.name}.loss() returns a tensor that has no gradient.")
        loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        if is_training or not hasattr(self.task, "metrics"):
            return {"loss": Mean(loss, count)}
        means = {}
        for name, given in self._dict("metrics", self._call("metrics", model, batch)).items():
            where = f'metrics()["{name}"]'
            value, its_count = self._split_pair(where, given)
            means[name] = Mean(self._number(where, value), its_count)
        return means | {"loss": Mean(loss, count)}

    def outputs(self, model: Any, batch: Any) -> list[Tensor]:
        given = self._call("outputs", model, batch)
        outputs = list(given) if isinstance(given, tuple | list) else [given]
        for each in outputs:
            if not isinstance(each, Tensor) or not each.ndim:
                raise InputError(
                    f"{self.name}.outputs() must return a tuple of tensors that can be joined "
                    f"along their first dimension. One of them is {kind_of(each)}."
                )
        # NumPy has no bfloat16.
        return [(t.float() if t.dtype == torch.bfloat16 else t).detach().cpu() for t in outputs]

    def score(self, outputs: list[list[Tensor]]) -> dict[str, float]:
        """Return the scores of a whole split, given the outputs of each of its batches."""
        columns = list(zip(*outputs, strict=True))
        for number, column in enumerate(columns, start=1):
            if len(shapes := {tuple(each.shape[1:]) for each in column}) > 1:
                raise InputError(
                    f"Tensor {number} of {self.name}.outputs() cannot be joined, as its rows have "
                    f"the shapes {sorted(shapes)[:2]}. Flatten it, and leave out any padding."
                )
        scores = self._dict("score", self.task.score(*map(torch.cat, columns)))
        return {k: self._number(f'score()["{k}"]', v).item() for k, v in scores.items()}

    def metric(self, name: str) -> Metric:
        """Return the headline metric, with a direction that is stated or that its name settles."""
        stated = getattr(self.task, "higher_is_better", None)
        if name == "loss":
            return Metric(name, False)
        if stated is not None:
            return Metric(name, bool(stated))
        for words, is_higher in (MAXIMISED, True), (MINIMISED, False):
            pattern = rf"(.*[_ /-])?({words})([_@ -]?\d+)?([_ -](score|rate|macro|micro))?"
            if re.fullmatch(pattern, name, re.IGNORECASE) and not INVERTING.search(name):
                return Metric(name, is_higher)
        raise InputError(
            f"Is a higher {name} better? Add `higher_is_better = True` to the class of "
            f"{self.name}, or `higher_is_better = False`."
        )

    def check_means(self, model: nn.Module, groups: list[list], collate: Callable) -> None:
        """Refuse a score that changes when a group of examples is scored in two unequal parts."""
        is_half = any(weight.element_size() < 4 for weight in model.parameters())
        tolerance = 2e-2 if is_half else 1e-4 if self.device.type == "cpu" else 1e-3

        def scored(examples: list, seed: int) -> dict[str, float]:
            interrupts.check()  # with a large model, all these passes take minutes
            with aside(seed, self.device):
                means = self.means(model, collate(examples))
            loss = means["loss"].value.exp().item()
            for name, (value, _) in means.items():
                if PERPLEXITY.search(name) and math.isclose(value.item(), loss, rel_tol=tolerance):
                    self.perplexities.add(name)
            return {
                name: value.item()
                for name, (value, count) in means.items()
                if count is None and name not in self.perplexities
            }

        def differs(name: str, one: float, other: float) -> bool:
            # A score that training has brought near 0 is mostly rounding error.
            self.scales[name] = max(self.scales.get(name, 0.0), abs(one))
            return not abs(one - other) <= tolerance * self.scales[name]

        faults: dict[str, list[tuple[float, float]]] = {}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for examples in groups:
                if (found := _disagreements(scored, examples, differs)) is None:
                    break
                for name, values in found.items():
                    faults.setdefault(name, []).append(values)
        # Once may be chance, such as a tie that rounding breaks in two ways.
        for name in sorted(faults, key=lambda name: name != "loss"):
            if len(faults[name]) > 1:
                raise InputError(self._advice(name, *faults[name][0]))

    def _advice(self, name: str, whole: float, in_parts: float) -> str:
        problem = (
            f"is not a mean over examples: it is {whole:.5g} on one batch, and {in_parts:.5g} on "
            "that batch in two parts. So its value on a split would be wrong."
        )
        if name == "loss":
            return (
                f"{self.name}.loss() {problem} If it is a mean over something else, such as "
                f"tokens, {PAIR}. If it is a sum, divide it by the number of examples. If it must "
                "depend on the whole batch, as a contrastive loss does, return that number as "
                "its count."
            )
        return (
            f'{self.name}.metrics()["{name}"] {problem} If it is a mean over something else, give '
            f"it as (mean, count). Otherwise {WHOLE.format(name=name)}"
        )

    def _call(self, method: str, model: Any, batch: Any) -> Any:
        call = getattr(self.task, method)
        if method not in self.differentiating:
            try:
                return call(model, batch)
            except RuntimeError as error:
                if torch.is_grad_enabled() or "require grad" not in str(error):
                    raise
                self.differentiating.add(method)
        with torch.enable_grad():
            return call(model, batch)

    def _split_pair(self, where: str, given: Any) -> tuple[Any, float | None]:
        if not (isinstance(given, tuple) and len(given) == 2):
            return given, None
        count = self._number(f"{where}'s count", given[1]).item()
        if not 0 <= count < math.inf:
            raise InputError(f"{self.name}.{where}'s count must be 0 or more, not {count:g}.")
        return given[0], count

    def _dict(self, method: str, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping) or not given:
            raise InputError(
                f"{self.name}.{method}() must return a dict of numbers, not {kind_of(given)}."
            )
        return {str(name): value for name, value in given.items()}

    def _number(self, where: str, value: Any) -> Tensor:
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise InputError(f"{self.name}.{where} must be one number, not {kind_of(value)}.")
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        return torch.as_tensor(value, dtype=dtype, device=self.device).detach().reshape(())


def _disagreements(
    scored: Callable[[list, int], dict[str, float]], examples: list, differs: Callable
) -> dict[str, tuple[float, float]] | None:
    """Return the scores that differ between the whole and its parts, each with both values.

    If every score comes with its count, there is nothing to check, and it returns None.
    """
    cut = max(len(examples) // 4, 2)

    def in_parts(seed: int) -> dict[str, float]:
        first, rest = scored(examples[:cut], 2 * seed + 100), scored(examples[cut:], 2 * seed + 101)
        return {k: v + (first[k] - v) * cut / len(examples) for k, v in rest.items()}

    try:
        if not (whole := scored(examples, 0)):
            return None
        wholes, parts = [whole], [in_parts(0)]
        suspects = [
            k for k, v in wholes[0].items() if math.isfinite(v) and differs(k, v, parts[0][k])
        ]
        is_random = suspects and any(scored(examples, 1)[k] != wholes[0][k] for k in suspects)
        for repeats, errors in LOOKS if is_random else ():
            for seed in range(len(wholes), repeats if suspects else 0):
                wholes.append(scored(examples, seed))
                parts.append(in_parts(seed))
            gaps = {k: [a[k] - b[k] for a, b in zip(wholes, parts, strict=True)] for k in suspects}
            suspects = [k for k in suspects if not _may_be_chance(gaps[k], errors)]
    except InputError:
        raise
    except Exception:  # it may need batches of the run's own size, and the run shows any real fault
        return {}
    return {name: (wholes[0][name], parts[0][name]) for name in suspects}


def _may_be_chance(gaps: list[float], errors: float) -> bool:
    return bool(abs(np.mean(gaps)) < errors * np.std(gaps, ddof=1) / math.sqrt(len(gaps)))
