# yolo-drs at nano width.
base: yolo-drs.yaml
width_multiple: 0.25
