name: lstm
layers: 2
units: 650
dropout: 0.5
