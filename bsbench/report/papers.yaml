# What the two papers ran and what they claim. docs/reports.md explains how verdicts are reached.

# A task below its scale is shown as reduced. Claims are judged only on a task with exactly these
# settings, and on optimizers with Table 1's rates.
tasks:
  - name: MNIST MLP
    experiment: bsadam-mnist
    is: {dataset.name: mnist, model.name: mlp}
    scale: {trainer.epochs: 100}
    recipe: {model.hidden: "[256]", model.activation: relu, trainer.batch_size: 128, dataset.augment: "false", optimizer.weight_decay: 0}
    table: &rates
      bsadam: &bounds {optimizer.min_lr: 0.01, optimizer.max_lr: 0.5}
      sgdm: {optimizer.lr: 0.1}
      adagrad: &slow {optimizer.lr: 0.001}
      adam: *slow
  - name: MNIST CNN
    experiment: bsadam-mnist
    is: {dataset.name: mnist, model.name: cnn}
    scale: {trainer.epochs: 75}
    recipe: {model.filters: 32, trainer.batch_size: 128, dataset.augment: "false", optimizer.weight_decay: 0}
    table: *rates
  - &cifar10
    name: CIFAR-10 ResNet-34
    experiment: bsadam-cifar10
    is: {dataset.name: cifar10, model.name: resnet34}
    scale: {trainer.epochs: 125}
    recipe: {trainer.batch_size: 128, dataset.augment: "true", optimizer.weight_decay: 0.0005}
    table: *rates
  - {<<: *cifar10, name: CIFAR-10 DenseNet-121, is: {dataset.name: cifar10, model.name: densenet121}}
  - {<<: *cifar10, name: CIFAR-10 SENet-34, is: {dataset.name: cifar10, model.name: senet34}}
  - <<: *cifar10
    name: CIFAR-100 ResNet-34
    experiment: bsadam-cifar100
    is: {dataset.name: cifar100, model.name: resnet34}
    table: {<<: *rates, bsadam: &wider {optimizer.min_lr: 0.05, optimizer.max_lr: 1}, sgdm: {optimizer.lr: 0.3}}
  - <<: *cifar10
    name: CIFAR-100 DenseNet-121
    experiment: bsadam-cifar100
    is: {dataset.name: cifar100, model.name: densenet121}
    table: {<<: *rates, bsadam: *wider}
  - <<: *cifar10
    name: CIFAR-100 SENet-34
    experiment: bsadam-cifar100
    is: {dataset.name: cifar100, model.name: senet34}
  - &ptb
    name: PTB 1-layer LSTM
    experiment: bsadam-ptb
    is: {dataset.name: ptb, model.name: lstm, model.layers: 1}
    scale: {trainer.epochs: 125, model.units: 650}
    recipe: {model.dropout: 0.5, dataset.window: 35, trainer.batch_size: 20, trainer.clip_norm: 0.25, optimizer.weight_decay: 0}
    table:
      bsadam: {optimizer.min_lr: 5, optimizer.max_lr: 100}
      sgd: {optimizer.lr: 50}
      adagrad: *slow
      adam: *slow
  - {<<: *ptb, name: PTB 2-layer LSTM, is: {dataset.name: ptb, model.name: lstm, model.layers: 2}}
  - &uci
    name: iris
    experiment: cg-uci
    is: {dataset.name: iris, model.name: mlp}
    scale: {simulations: 500, trainer.epochs: 1000}
    recipe: {model.hidden: "[7]", dataset.folds: 10, trainer.error_goal: 0.01}
    table: {}
  - <<: *uci
    name: diabetes
    is: {dataset.name: diabetes, model.name: mlp}
    scale: &longer {simulations: 500, trainer.epochs: 2000}
    recipe: {model.hidden: "[4, 4]", dataset.folds: 10, trainer.error_goal: 0.14}
  - <<: *uci
    name: sonar
    is: {dataset.name: sonar, model.name: mlp}
    recipe: {model.hidden: "[24]", dataset.folds: 3, trainer.error_goal: 0.1}
  - <<: *uci
    name: yeast
    is: {dataset.name: yeast, model.name: mlp}
    scale: *longer
    recipe: {model.hidden: "[16]", dataset.folds: 10, trainer.error_goal: 0.05}
  - <<: *uci
    name: ecoli
    is: {dataset.name: ecoli, model.name: mlp}
    scale: *longer
    recipe: {model.hidden: "[16]", dataset.folds: 4, trainer.error_goal: 0.02}

# The other settings of each optimizer, as the papers have them.
optimizers:
  bsadam: &bsadam {optimizer.name: bsadam, optimizer.lr: 0.001, optimizer.schedule: linear, optimizer.betas: "[0.9, 0.999]"}
  exponential: {<<: [*bounds, *bsadam], optimizer.schedule: exponential}
  trigonometric: {<<: [*bounds, *bsadam], optimizer.schedule: trigonometric}
  adagrad: &stepped {optimizer.name: adagrad, scheduler.name: step, scheduler.after: 0.8, scheduler.factor: 0.1, scheduler.warmup_epochs: 0}
  adam: {<<: *stepped, optimizer.name: adam, optimizer.betas: "[0.9, 0.999]"}
  sgd: {<<: *stepped, optimizer.name: sgd, optimizer.momentum: 0}
  sgdm: {<<: *stepped, optimizer.name: sgdm, optimizer.momentum: 0.9}
  rmsprop: {<<: *stepped, optimizer.name: rmsprop, optimizer.lr: 0.01}
  pr: &cg {optimizer.name: pr, model.activation: logistic, optimizer.c1: 0.0001, optimizer.c2: 0.5, optimizer.descent_weight: 1, optimizer.weight_decay: 0}
  pr+: {<<: *cg, optimizer.name: pr+}
  mpr+: {<<: *cg, optimizer.name: mpr+}

# `ahead` must beat each of `behind`, or trail by less than `margin` (in points of accuracy or
# perplexity). `where` lists the beginnings of task names.
claims:
  - text: Bsadam ends at least as accurate as SGDM, within 0.2 points
    where: [MNIST]
    measure: last_test
    ahead: [bsadam]
    behind: [sgdm]
    margin: 0.2
  - {text: Bsadam leads SGDM early on, where: [MNIST, CIFAR], measure: early_test, ahead: [bsadam], behind: [sgdm]}
  - {text: SGDM ends ahead of Adam and Adagrad, where: [MNIST], measure: last_test, ahead: [sgdm], behind: [adam, adagrad]}
  - {text: Adagrad is the fastest on the training set, where: [MNIST], measure: early_train, ahead: [adagrad], behind: [bsadam, sgdm, adam]}
  - {text: RMSprop ends least accurate, where: [MNIST], measure: last_test, ahead: [bsadam, sgdm, adam, adagrad], behind: [rmsprop]}
  - {text: Adam trails SGDM on CIFAR, where: [CIFAR], measure: last_test, ahead: [sgdm], behind: [adam]}
  - {text: Bsadam ends most accurate on CIFAR, where: [CIFAR], measure: last_test, ahead: [bsadam], behind: [sgdm, adam, adagrad]}
  - text: Bsadam ends at least as low as SGD, within 1 point of perplexity
    where: [PTB]
    measure: last_val
    ahead: [bsadam]
    behind: [sgd]
    margin: 1
  - {text: SGD ends at a lower perplexity than Adam, where: [PTB], measure: last_val, ahead: [sgd], behind: [adam]}
  - text: The linear schedule ends best
    where: [CIFAR-10 SENet]
    experiment: bsadam-schedules
    measure: last_test
    ahead: [bsadam]
    behind: [exponential, trigonometric]
  - text: MPR+ needs the fewest evaluations
    where: &tables [iris, diabetes, sonar, yeast, ecoli]
    measure: evaluations
    ahead: [mpr+]
    behind: [pr, pr+]
  - {text: MPR+ generalises best, where: *tables, measure: last_test, ahead: [mpr+], behind: [pr, pr+]}
  - {text: MPR+ reaches the goal at least 99% of the time, where: *tables, measure: success, ahead: [mpr+], at_least: 99}
  - {text: PR and PR+ reach the goal on yeast at most 10% of the time, where: [yeast], measure: success, behind: [pr, pr+], at_most: 10}
