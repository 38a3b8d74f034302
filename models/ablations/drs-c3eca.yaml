# YOLO-DRS: efficient channel attention in place of LEC.
base: yolov5s.yaml
layers:
  6: [-1, 9, C3ECA, [512]]
  8: [-1, 3, C3ECA, [1024]]
