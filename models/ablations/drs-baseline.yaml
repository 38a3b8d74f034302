# YOLO-DRS: the baseline.
base: yolov5s.yaml
