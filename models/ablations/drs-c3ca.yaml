# YOLO-DRS: coordinate attention in place of LEC.
base: yolov5s.yaml
layers:
  6: [-1, 9, C3CA, [512]]
  8: [-1, 3, C3CA, [1024]]
