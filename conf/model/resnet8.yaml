name: resnet8
