import io
import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from support import CG

from bsbench.optim import ConjugateGradient
from bsbench.optim.beta_rules import RULES, LastStep
from bsbench.optim.line_search import Point, strong_wolfe

pytestmark = pytest.mark.filterwarnings("error")

PROBLEMS = {
    "rosenbrock": (
        lambda w: (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum(),
        [-1.2, 1.0],
    ),
    "beale": (
        lambda w: sum((c - w[0] + w[0] * w[1] ** n) ** 2 for n, c in enumerate(BEALE, 1)),
        [1.0, 1.0],
    ),
    "himmelblau": (lambda w: (w[0] ** 2 + w[1] - 11) ** 2 + (w[0] + w[1] ** 2 - 7) ** 2, [2.0, 1]),
    "trid": (lambda w: ((w - 1) ** 2).sum() - (w[1:] * w[:-1]).sum(), [0.0] * 6),
}
BEALE = (1.5, 2.25, 2.625)


class Solver:
    def __init__(self, function, start, device="cpu", **settings):
        self.w = torch.tensor(start, dtype=torch.float64, device=device, requires_grad=True)
        self.function, self.visited = function, []
        self.optimizer = ConjugateGradient([self.w], **{"max_iterations": 1000} | settings)

    def closure(self):
        self.visited.append(tuple(self.w.tolist()))
        self.optimizer.zero_grad()
        loss = self.function(self.w)
        loss.backward()
        return loss

    def step(self):
        return self.optimizer.step(self.closure)

    def solve(self):
        while self.optimizer.status == "running":
            self.step()
        return self.w.detach().cpu().numpy()

    def point(self):
        w = self.w.detach().clone().requires_grad_()
        value = self.function(w)
        return w.detach(), value.item(), torch.autograd.grad(value, w)[0]


def test_rules_by_hand():
    def vector(*values):
        return torch.tensor(values, dtype=torch.float64)

    # s = (−1, 0) and y = (−3, 1), so θ = 2·1 − 1 = 1, ỹ = (−4, 1) and b = 5/4.
    step = LastStep(vector(-1, 1), vector(2, 0), vector(-2, 0), 0.5, 1, 0.5)
    assert RULES["pr"](step) == RULES["pr+"](step) == 1
    assert RULES["mpr+"](step) == 5 / 4 - 0.5 * 17 / 16 * 2
    step = step._replace(gradient=vector(1, 0))
    assert (RULES["pr"](step), RULES["pr+"](step)) == (-0.25, 0)


@pytest.mark.parametrize("weight", [0.26, 1.0, 10.0])
def test_mpr_plus_descends_for_any_vectors(weight):
    rng, betas = np.random.default_rng(0), []

    def draw(*shape):
        return torch.tensor(rng.normal(size=shape) * 10 ** rng.uniform(-1.5, 1.5))

    for _ in range(1000):
        g, d = draw(3), draw(3)
        betas.append(RULES["mpr+"](LastStep(g, draw(3), d, draw().abs(), draw(), weight)))
        assert g @ (betas[-1] * d - g) <= -(1 - 1 / (4 * weight)) * (g @ g) * (1 - 1e-9)
    assert min(betas) == 0 < max(betas)


@pytest.mark.parametrize("c2", [0.01, 0.5, 0.9])
def test_line_search_meets_wolfe_on_wavy_lines(c2):
    def evaluate(line, t):
        c, a, f = line
        return (t - c) ** 2 - a * np.sin(f * t), 2 * (t - c) - a * f * np.cos(f * t), t

    rng = np.random.default_rng(0)
    for line in 10 ** rng.uniform(-2, 2, (500, 3)):
        start = Point(0, *evaluate(line, 0)[:2])
        with np.errstate(all="ignore"):
            found, last, _ = strong_wolfe(evaluate, line, start, 10 ** rng.uniform(-4, 4), 1e-4, c2)
        value, slope, _ = evaluate(line, found.step)
        assert found.step == last and value <= start.value + 1e-4 * found.step * start.slope
        assert abs(slope) <= c2 * abs(start.slope)


@pytest.mark.parametrize("rule", CG)
def test_every_accepted_step_meets_wolfe_and_no_point_is_evaluated_twice(rule):
    start = np.random.default_rng(1).normal(size=6)
    solver = Solver(PROBLEMS["rosenbrock"][0], start, rule=rule)
    for _ in range(40):
        w, value, gradient = solver.point()
        assert solver.step() == value
        new_w, new_value, new_gradient = solver.point()
        slope = gradient @ (new_w - w)
        assert new_value <= value + 1e-4 * slope < value
        assert abs(new_gradient @ (new_w - w)) <= 0.5 * abs(slope)
    assert solver.optimizer.iterations == 40
    assert solver.optimizer.evaluations == len(solver.visited) == len(set(solver.visited))


@pytest.mark.parametrize("rule", CG)
def test_quadratic_takes_n_iterations_and_has_no_theta(rule):
    n, rng = 8, np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    matrix = torch.tensor(basis * np.linspace(1, 20, n) @ basis.T)
    tight = {"c1": 1e-10, "c2": 1e-8, "tolerance": 1e-6}
    solver = Solver(lambda w: w @ matrix @ w / 2, rng.normal(size=n), rule=rule, **tight)
    while solver.optimizer.status == "running":
        w, value, gradient = solver.point()
        solver.step()
        new_w, new_value, new_gradient = solver.point()
        assert abs(2 * (value - new_value) + (gradient + new_gradient) @ (new_w - w)) < 1e-12
    assert solver.optimizer.status == "stationary"
    assert solver.optimizer.iterations <= n + 1


@pytest.mark.parametrize("rule", CG)
@pytest.mark.parametrize("name", PROBLEMS)
def test_reaches_scipys_minimum(name, rule):
    function, start = PROBLEMS[name]
    expected = minimize(function, start, method="BFGS", jac="3-point", tol=1e-9).x
    solver = Solver(function, start, rule=rule, tolerance=1e-5)
    np.testing.assert_allclose(solver.solve(), expected, atol=1e-4)
    assert solver.optimizer.status == "stationary"


def test_only_pr_and_pr_plus_restart():
    restarts = {}
    for rule in CG:
        solver = Solver(*PROBLEMS["rosenbrock"], rule=rule, c2=0.9)
        solver.solve()
        restarts[rule] = solver.optimizer.restarts
    assert restarts["mpr+"] == 0 < min(restarts["pr"], restarts["pr+"])


def test_step_shrinks_where_the_objective_is_nan():
    def fenced(w):
        return (w - 0.01).square().sum() * (1 if w.norm() < 0.05 else math.nan)

    np.testing.assert_allclose(Solver(fenced, [0.0, 0.0]).solve(), 0.01)


def test_failed_search_restores_the_weights_exactly():
    start = [0.1, 1e-17, 1 / 3]
    solver = Solver(lambda w: w.sum(), start)  # no minimum, so no step flattens the slope
    assert solver.solve().tolist() == start
    assert (solver.optimizer.status, solver.optimizer.iterations) == ("line_search_failed", 0)


def test_endings_are_named_and_final():
    for status, settings in {
        "goal_met": {"error_goal": 1.0},
        "max_iterations": {"max_iterations": 3},
    }.items():
        solver = Solver(*PROBLEMS["rosenbrock"], **settings)
        end, evaluations = solver.solve().copy(), solver.optimizer.evaluations
        solver.step()
        assert (solver.optimizer.status, solver.optimizer.evaluations) == (status, evaluations)
        assert solver.w.tolist() == end.tolist()


def test_notices_weights_that_were_moved_from_outside():
    solver = Solver(*PROBLEMS["himmelblau"])
    solver.solve()
    solver.w.data.copy_(torch.tensor([-3.0, 3.0]))
    solver.step()
    np.testing.assert_allclose(solver.solve(), [-2.805118, 3.131312], atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_state_dict_continues_exactly(device):
    function, start = PROBLEMS["rosenbrock"]
    solver, file = Solver(function, start, device), io.BytesIO()
    for _ in range(5):
        solver.step()
    torch.save(solver.optimizer.state_dict(), file)
    file.seek(0)
    twin = Solver(function, solver.w.tolist(), device, rule="pr", c2=0.1)
    twin.optimizer.load_state_dict(torch.load(file, "cpu", weights_only=True))
    assert twin.solve().tolist() == solver.solve().tolist()
    assert twin.optimizer.evaluations == solver.optimizer.evaluations


@pytest.mark.parametrize("bad", [{"rule": "fr"}, {"c1": 0.6}, {"descent_weight": 0.25}])
def test_bad_settings_are_quoted(bad):
    with pytest.raises(ValueError, match=str(*bad.values())):
        ConjugateGradient([torch.zeros(1)], **bad)
