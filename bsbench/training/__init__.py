"""The training loop, what a step is, and the optimizers that take one."""

from bsbench.config.schema import BsadamConfig, CgConfig, Config, CustomOptimizer, MuonConfig
from bsbench.training.optimizers import BsadamSpec, ConjugateGradientSpec, MuonSpec, OptimizerSpec
from bsbench.training.users_optimizer import UsersSpec

SPECS: dict[type, type[OptimizerSpec]] = {
    BsadamConfig: BsadamSpec,
    MuonConfig: MuonSpec,
    CgConfig: ConjugateGradientSpec,
    CustomOptimizer: UsersSpec,
}


def optimizer_spec(config: Config) -> OptimizerSpec:
    return SPECS.get(type(config.optimizer), OptimizerSpec)(config)
