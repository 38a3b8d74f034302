# YOLO-DRS: squeeze-and-excitation attention in place of LEC.
base: yolov5s.yaml
layers:
  6: [-1, 9, C3SE, [512]]
  8: [-1, 3, C3SE, [1024]]
