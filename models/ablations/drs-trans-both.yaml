# YOLO-DRS: both upsamplings transposed.
base: yolov5s.yaml
layers:
  11: [-1, 1, TransposedUpsample, []]
  15: [-1, 1, TransposedUpsample, []]
