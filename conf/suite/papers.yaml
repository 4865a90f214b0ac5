# The Bsadam paper's tasks at full length, for GPUs. At that length a classifier's validation loss
# rises while its accuracy still improves, so the metric decides.
shared: compare.speedup=true compare.untuned=true compare.tune_on=metric
tasks:
  cifar10-resnet34: dataset=cifar10 model=resnet34
  cifar10-densenet121: dataset=cifar10 model=densenet121
  cifar10-senet34: dataset=cifar10 model=senet34
  cifar100-resnet34: dataset=cifar100 model=resnet34
  cifar100-densenet121: dataset=cifar100 model=densenet121
  cifar100-senet34: dataset=cifar100 model=senet34
  ptb-lstm1: dataset=ptb model=lstm model.layers=1
  ptb-lstm2: dataset=ptb model=lstm model.layers=2
