# YOLOv5s with LeakyReLU for SiLU.
base: yolov5s.yaml
activation: nn.LeakyReLU(0.1)
