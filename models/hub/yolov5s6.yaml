# The same model, at the path that YOLOv5 gives it.
base: ../yolov5s6.yaml
