name: mlp
hidden: [256]
activation: relu
