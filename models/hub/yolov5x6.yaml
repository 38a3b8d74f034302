# YOLOv5x with a stride-64 level.
base: yolov5s6.yaml
depth_multiple: 1.33
width_multiple: 1.25
