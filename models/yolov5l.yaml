# The YOLOv5l baseline.
base: yolov5s.yaml
depth_multiple: 1.0
width_multiple: 1.0
