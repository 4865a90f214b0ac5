# It needs no download. Both budgets end while AdamW still gains clearly from twice the steps.
shared: compare.speedup=true dataset=digits
tasks:
  digits-mlp: model=mlp model.hidden=[64,64,64] trainer.steps=40 trainer.batch_size=64
  digits-autoencoder: model=autoencoder trainer.steps=2000 trainer.batch_size=64
