# YOLOv5s with self-attention in the backbone's last block.
base: yolov5s.yaml
layers:
  8: [-1, 3, C3TR, [1024]]
