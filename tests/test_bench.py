import yaml
from support import runs_in
from torch.optim.optimizer import register_optimizer_step_post_hook

from scripts.bench import plain_comparison


def test_the_plain_script_takes_as_many_steps_as_a_comparison(bench):
    small = "trainer.steps=8 compare.trials=3 compare.seeds=1 compare.speedup=false"
    line = "compare optimizer=bsadam,sgdm,adamw suite=offline optimizer.max_lr=0.01"
    bench(f"{line} {small} hydra/launcher=basic")
    runs, steps = runs_in() + runs_in("results/runs/trials"), []
    runs = [run for run in runs if run.summary["status"] == "finished"]
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        for run in runs:
            plain_comparison.train(yaml.safe_load((run.path / "config.yaml").read_text()))
    assert len(steps) == sum(run.summary["step"] for run in runs) >= 2 * 3 * 4 * 8
