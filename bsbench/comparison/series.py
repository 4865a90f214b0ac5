"""Make all the runs of one search in one job of a cluster, since most of them are short."""

from collections.abc import Callable
from dataclasses import dataclass

from bsbench import progress
from bsbench.comparison.protocol import next_jobs
from bsbench.comparison.spec import ComparisonSpec
from bsbench.config.schema import Job
from bsbench.custom import notebook
from bsbench.launch.cluster import Known, job_key
from bsbench.launch.launchers import make_executor
from bsbench.runs.comparison import ComparisonRun


@dataclass(frozen=True)
class Search:
    """This goes on with one seed's search as far as it can, and the command then replays that."""

    spec: ComparisonSpec
    runs: list[ComparisonRun]  # all of its task's so far
    started: dict[Job, ComparisonRun]  # those of this search that are to be made first
    stamp: Callable[[Job], Job]

    @property
    def name(self) -> tuple:
        run = next(iter(self.started.values()))
        return run.entry, run.search

    def __call__(self) -> Known:
        (first_job, first), *_ = self.started.items()
        notebook.defined.update(first_job.definitions)
        under_way, known = dict(self.started), {}
        with progress.quietly(), make_executor({}, [first_job], count=2) as executor:
            executor.submit(under_way)
            for job, outcome in executor.outcomes():
                known[job_key(job)], run = outcome, under_way.pop(job)
                run.summary, run.failure = outcome.summary, outcome.failure
                if run.is_fatal:
                    break
                for later, its_run in next_jobs(self.spec, self.runs).items():
                    if its_run.is_of_search(first):
                        self.runs.append(its_run)
                        under_way[later := self.stamp(later)] = its_run
                        executor.submit([later])
        return known
