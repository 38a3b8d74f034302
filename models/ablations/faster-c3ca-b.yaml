# Faster and Lightweight: C3CA alone, attention after the convolutions.
base: yolov5s.yaml
layers:
  13: [-1, 3, C3CA, [512, False, b]]
  17: [-1, 3, C3CA, [256, False, b]]
  20: [-1, 3, C3CA, [512, False, b]]
  23: [-1, 3, C3CA, [1024, False, b]]
