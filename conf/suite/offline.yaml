# It needs no download. On each task, five seeds find an optimizer that is 1.5 times as fast; after
# a change, show that with `scripts/check_compare`. An accuracy on digits is too noisy for that.
shared: >-
  compare.speedup=true compare.untuned=true dataset=digits model=autoencoder trainer.batch_size=64
tasks:
  digits-autoencoder: model.hidden=[128,32] trainer.steps=60
  digits-shallow-autoencoder: model.hidden=[32] trainer.steps=50
