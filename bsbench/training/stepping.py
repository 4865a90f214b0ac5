"""Take one optimizer step on one batch, in whichever way the optimizer is meant to be called."""

import math
import re
import traceback
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bsbench.custom.conventions import takes_closure
from bsbench.errors import InputError, blamed_line, is_out_of_memory
from bsbench.optim.combined import parts_of
from bsbench.tasks.base import Batch, Sums
from bsbench.training.bfloat16 import ProductsInFloat32, lacks_bfloat16
from bsbench.training.clocks import Stopwatch
from bsbench.training.objective import Objective
from bsbench.training.optimizers import OptimizerSpec

# Per key of a user's optimizer: what calls for it in an error or in the line that raised it.
FIRST_STEP_ADVICE = {
    "closure": (r"closure(?!\))", "needs a closure"),
    "create_graph": (r"does not require grad|create_graph", "differentiates the gradient"),
    "matrices_only": (r"2-?d (param|matri)|assert.*(ndim|dim\(\))", "takes only matrices"),
}

type Measured = tuple[Sums, Tensor]  # a batch's sums, and the norm of its gradient


class Stepper:
    def __init__(
        self, objective: Objective, optimizer: torch.optim.Optimizer, spec: OptimizerSpec
    ) -> None:
        self.objective, self.optimizer, self.settings = objective, optimizer, spec.settings
        self.stopwatch = Stopwatch(objective.world.device)
        self.evaluations = 0  # of a gradient
        self.insists_on_closure = takes_closure(optimizer)
        self.takes_closure = takes_closure(optimizer, self.settings)
        self.create_graph = getattr(self.settings, "create_graph", False)
        self.extra_calls = [
            (getattr(part, name), every)
            for name, every in (getattr(self.settings, "call_every", None) or {}).items()
            for part in parts_of(optimizer)
            if every and hasattr(part, name)
        ]
        is_slow = spec.may_use_bfloat16 and lacks_bfloat16(objective.world.device)
        self.widening = ProductsInFloat32() if is_slow else None

    def step(self, batch: Batch, number: int) -> Measured:
        """Return what was measured before the weights moved."""
        step = self._with_closure if self.takes_closure else self._plainly
        measured = step(batch, number)
        if number == 0 and self.widening and not self.widening.was_needed:
            self.widening = None  # it slows every other operation a little
        return measured

    def _gradient(self, batch: Batch) -> Measured:
        self.evaluations += 1
        return self.objective.gradient(batch, self.create_graph)

    def _call_extras(self, number: int) -> None:
        for call, every in self.extra_calls:
            if number % every == 0:
                call()

    def _plainly(self, batch: Batch, number: int) -> Measured:
        measured = self._gradient(batch)
        self.stopwatch.start()
        try:
            with self.widening or nullcontext():
                self._call_extras(number)
                self.optimizer.step()
        except Exception as error:
            # With a gradient that is not finite it has diverged, which the caller will see.
            if is_out_of_memory(error) or math.isfinite(measured[1]):
                raise self._with_advice(error) from error.__cause__
        self.stopwatch.stop()
        return measured

    def _with_advice(self, error: Exception) -> Exception:
        """Turn an error in the first step into advice, for needs that a signature does not tell."""
        line = blamed_line(traceback.extract_tb(error.__traceback__))
        for key, (signs, need) in FIRST_STEP_ADVICE.items():
            is_unset = getattr(self.settings, key, None) is False
            text = f"{type(error).__name__} {error} {line}".lower()
            if self.evaluations == 1 and is_unset and re.search(signs, text):
                return InputError(
                    f"{self.settings.name} {need} ({line}). Add optimizer.{key}=true."
                )
        return error

    def _with_closure(self, batch: Batch, number: int) -> Measured:
        objective, measured = self.objective, list[Measured]()
        rewind = keep_first = objective.rewinder()
        ahead: list[tuple[Tensor, Tensor, Tensor | None]] = []  # weights, copies and gradients

        def evaluate() -> None:
            nonlocal keep_first
            rewind()
            with torch.enable_grad():
                measured.append(self._gradient(batch))
            if len(measured) == 1:
                keep_first = objective.rewinder()
                self._call_extras(number)

        def closure() -> Any:
            nonlocal ahead
            self.stopwatch.stop()
            # At the same weights it is the same gradient, which must not be paid for twice.
            if ahead and all(torch.equal(weight, old) for weight, old, _ in ahead):
                for weight, _, gradient in ahead:
                    weight.grad = gradient
            else:
                evaluate()
            ahead = []
            loss = objective.mean_loss(measured[-1][0], batch)
            self.stopwatch.start()
            return loss

        if not self.insists_on_closure:  # such an optimizer may count on a gradient being there
            evaluate()
            ahead = [
                (each, each.detach().clone(), None if each.grad is None else each.grad.clone())
                for each in objective.weights
            ]
        self.stopwatch.start()
        self.optimizer.step(closure)
        self.stopwatch.stop()
        if len(measured) > 1:  # BatchNorm must not learn from weights that were only tried
            keep_first()
        return measured[0]
