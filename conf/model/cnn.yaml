name: cnn
filters: 32
