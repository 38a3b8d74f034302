# yolov5s-faster at nano width.
base: yolov5s-faster.yaml
width_multiple: 0.25
