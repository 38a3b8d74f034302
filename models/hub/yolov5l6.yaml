# YOLOv5l with a stride-64 level.
base: yolov5s6.yaml
depth_multiple: 1.0
width_multiple: 1.0
