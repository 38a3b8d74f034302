# Faster and Lightweight: FasterConv alone, with its blocks repeated inside one C3.
base: yolov5s.yaml
layers:
  2: [-1, 3, FasterConvInner, [128]]
  4: [-1, 6, FasterConvInner, [256]]
  6: [-1, 9, FasterConvInner, [512]]
  8: [-1, 3, FasterConvInner, [1024]]
