# Faster and Lightweight: the full model, with the CARAFE that gives the printed 6.84 M parameters.
base: yolov5s-faster.yaml
layers:
  11: [-1, 1, CARAFE, [64, 5, 5, False]]
  15: [-1, 1, CARAFE, [64, 5, 5, False]]
