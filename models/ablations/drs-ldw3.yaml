# YOLO-DRS: EMA with one LDW branch.
base: yolov5s.yaml
layers:
  6: [-1, 9, LEC, [512, True, top, ReLU, [3]]]
  8: [-1, 3, LEC, [1024, True, top, ReLU, [3]]]
