name: senet34
