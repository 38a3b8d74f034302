# Faster and Lightweight: FasterConv alone.
base: yolov5s.yaml
layers:
  2: [-1, 3, FasterConv, [128]]
  4: [-1, 6, FasterConv, [256]]
  6: [-1, 9, FasterConv, [512]]
  8: [-1, 3, FasterConv, [1024]]
