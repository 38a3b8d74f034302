# YOLO-DRS: LEC alone, position both.
base: yolov5s.yaml
layers:
  6: [-1, 9, LEC, [512, True, both]]
  8: [-1, 3, LEC, [1024, True, both]]
