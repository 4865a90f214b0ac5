# @package _global_
# Both papers' optimizers on the five tables, with the same folds, starting weights and goals.
hydra:
  sweeper:
    params:
      dataset: iris,diabetes,sonar,yeast,ecoli
      simulations: 50
grids:
  - optimizer=pr,pr+,mpr+,bsadam
  # The default rates suit cross-entropy on batches. This error's gradients are far smaller, so
  # each baseline also gets rates that give it a fair chance; the report lists them all.
  - optimizer=adam optimizer.lr=0.001,0.01,0.1
  - optimizer=sgdm optimizer.lr=0.1,1,10
