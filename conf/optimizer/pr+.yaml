name: pr+
c1: 1e-4
c2: 0.5
weight_decay: ${recipe.weight_decay}
max_passes: null
