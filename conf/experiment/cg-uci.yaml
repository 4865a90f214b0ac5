# @package _global_
# The conjugate-gradient paper's whole study.
hydra:
  sweeper:
    params:
      dataset: iris,diabetes,sonar,yeast,ecoli
      optimizer: pr,pr+,mpr+
grids:
  - simulations=500
  # Networks that train together share their time, so the time profile needs some trained alone.
  - simulations=10 dataset.block_size=1
