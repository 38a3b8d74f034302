# Faster and Lightweight: C3CA alone, attention between the convolutions.
base: yolov5s.yaml
layers:
  13: [-1, 3, C3CA, [512, False, a]]
  17: [-1, 3, C3CA, [256, False, a]]
  20: [-1, 3, C3CA, [512, False, a]]
  23: [-1, 3, C3CA, [1024, False, a]]
