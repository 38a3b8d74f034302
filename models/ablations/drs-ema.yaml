# YOLO-DRS: plain EMA attention.
base: yolov5s.yaml
layers:
  6: [-1, 9, C3EMA, [512]]
  8: [-1, 3, C3EMA, [1024]]
