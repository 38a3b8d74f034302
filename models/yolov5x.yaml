# The YOLOv5x baseline.
base: yolov5s.yaml
depth_multiple: 1.33
width_multiple: 1.25
