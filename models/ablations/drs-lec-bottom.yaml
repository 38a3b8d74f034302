# YOLO-DRS: LEC alone, position bottom.
base: yolov5s.yaml
layers:
  6: [-1, 9, LEC, [512, True, bottom]]
  8: [-1, 3, LEC, [1024, True, bottom]]
