# The YOLOv5m baseline.
base: yolov5s.yaml
depth_multiple: 0.67
width_multiple: 0.75
