# Faster and Lightweight: all four modules, with XIoU.
base: yolov5s-faster.yaml
