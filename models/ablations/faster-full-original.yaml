# Faster and Lightweight: the full model, with CARAFE at its authors' sizes.
base: yolov5s-faster.yaml
layers:
  11: [-1, 1, CARAFE, [64, 3, 5, False]]
  15: [-1, 1, CARAFE, [64, 3, 5, False]]
