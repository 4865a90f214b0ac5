"""Whether the runs on a task show one optimizer to be the best."""

from typing import NamedTuple

from bsbench.report.groups import Group, Task
from bsbench.report.labels import optimizer_names
from bsbench.report.statistics import MIN_PAIRS

MAX_TRIAL_RATIO = 2


class Conclusion(NamedTuple):
    text: str
    winner: Group | None = None


def conclusion(task: Task) -> Conclusion:
    leader, *rest = task.shown
    rivals = [group for group in rest if group.optimizer != leader.optimizer]
    if not leader.finished or not rivals:
        return Conclusion("There is nothing to compare.")
    if objection := _objection(task, leader, rivals):
        return Conclusion(f"No winner: {objection}.")
    name = optimizer_names(task)[leader.optimizer]
    if any(not rival.finished for rival in rivals):
        return Conclusion(
            f"{name} is clearly ahead of every optimizer that did not diverge.", leader
        )
    return Conclusion(f"{name} is clearly ahead of every other optimizer.", leader)


def _objection(task: Task, leader: Group, rivals: list[Group]) -> str | None:
    names = optimizer_names(task)
    name = names[leader.optimizer]
    if task.headline != "test":
        return f"these are tuning runs, and a verdict needs test scores on {MIN_PAIRS} seeds"
    if leader.diverged or any(not (rival.finished or rival.diverged) for rival in rivals):
        return "some runs have no result"
    if not any(rival.finished for rival in rivals):
        return f"the others diverged, which does not show that {name} did well"
    if task.choices[leader.optimizer] is None:
        lacking = "seeds that they share" if task.has_validation else "validation data"
        return f"without {lacking}, none of {name}'s settings is chosen"

    for rival in rivals:
        other = names[rival.optimizer]
        if rival.settings.get("trainer.clip_norm") != leader.settings.get("trainer.clip_norm"):
            return f"{name} and {other} differ in trainer.clip_norm"
        if task.trials(leader) > MAX_TRIAL_RATIO * task.trials(rival):
            return (
                f"{name} had {task.trials(leader)} tuning trials, and {other} only "
                f"{task.trials(rival)}"
            )
    for rival in (rival for rival in rivals if rival.finished):
        lead, other = task.difference(leader, rival).times(task.sign), names[rival.optimizer]
        if lead.size < MIN_PAIRS:
            return f"that needs {MIN_PAIRS} seeds on which both {name} and {other} finished"
        if not lead.low > 0:
            return f"{name} is not clearly ahead of {other}"
    return None
