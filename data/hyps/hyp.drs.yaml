# YOLO-DRS (2023). The paper states these values; we take the rest to be YOLOv5's. Train with --batch 16.
base: hyp.scratch-low.yaml
optimizer: SGD
mosaic: 1.0
box_loss: ciou
