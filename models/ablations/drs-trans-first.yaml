# YOLO-DRS: the first upsampling transposed.
base: yolov5s.yaml
layers:
  11: [-1, 1, TransposedUpsample, []]
