# For a CPU. Every budget ends while AdamW still gains clearly from twice the steps.
shared: compare.speedup=true compare.untuned=true
tasks:
  mnist-cnn: dataset=mnist model=cnn trainer.steps=1000 trainer.batch_size=64 trainer.eval_every=100
  mnist-autoencoder: >-
    dataset=mnist model=autoencoder model.hidden=[256,128,64,30]
    trainer.steps=1500 trainer.batch_size=128 trainer.eval_every=150
  ptb-transformer: >-
    dataset=ptb model=transformer dataset.tokens=char trainer.steps=1000 trainer.eval_every=200
  cifar10-resnet8: >-
    dataset=cifar10 model=resnet8 trainer.steps=600 trainer.batch_size=64 trainer.eval_every=150
