name: densenet121
