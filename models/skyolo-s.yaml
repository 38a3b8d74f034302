# YOLOv5s with box voting in its head. It takes all of yolov5s.pt's weights.
base: yolov5s.yaml
layers:
  24: [[17, 20, 23], 1, VoteDetect, [nc, anchors]]
