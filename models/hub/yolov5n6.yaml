# YOLOv5n with a stride-64 level.
base: yolov5s6.yaml
depth_multiple: 0.33
width_multiple: 0.25
