# Mishchenko and Defazio (2023), from their package. Its lr multiplies the rate that it estimates.
_target_: prodigyopt.Prodigy
lr: 1.0
weight_decay: 0.0  # decoupled
d0: 1e-6
d_coef: 1.0
slice_p: 1
eps: 1e-8
