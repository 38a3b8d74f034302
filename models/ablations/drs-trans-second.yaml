# YOLO-DRS: the second upsampling transposed.
base: yolov5s.yaml
layers:
  15: [-1, 1, TransposedUpsample, []]
