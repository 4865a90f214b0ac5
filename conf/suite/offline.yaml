# It needs no download. The budgets end while AdamW still gains fast, so that five seeds find an
# optimizer that is 1.5 times as fast. After a change, show that with `scripts/check_compare`.
shared: compare.speedup=true dataset=digits trainer.batch_size=64
tasks:
  digits-mlp: model=mlp model.hidden=[128,128] trainer.steps=20
  digits-autoencoder: model=autoencoder model.hidden=[128,32] trainer.steps=60
