# Faster and Lightweight: CARAFE alone, at its authors' sizes.
base: yolov5s.yaml
layers:
  11: [-1, 1, CARAFE, [64, 3, 5, False]]
  15: [-1, 1, CARAFE, [64, 3, 5, False]]
