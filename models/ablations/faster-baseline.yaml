# Faster and Lightweight: the baseline.
base: yolov5s.yaml
