# YOLOv5l with a stride-4 level.
base: yolov5s-p2.yaml
depth_multiple: 1.0
width_multiple: 1.0
