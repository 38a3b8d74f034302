# Faster and Lightweight: CARAFE alone.
base: yolov5s.yaml
layers:
  11: [-1, 1, CARAFE, []]
  15: [-1, 1, CARAFE, []]
