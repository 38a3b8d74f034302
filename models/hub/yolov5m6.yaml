# YOLOv5m with a stride-64 level.
base: yolov5s6.yaml
depth_multiple: 0.67
width_multiple: 0.75
