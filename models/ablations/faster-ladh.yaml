# Faster and Lightweight: LADH alone.
base: yolov5s.yaml
layers:
  24: [[17, 20, 23], 1, LADH, [nc, anchors]]
