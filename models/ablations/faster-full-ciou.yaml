# Faster and Lightweight: all four modules, with CIoU.
base: yolov5s-faster.yaml
box_loss: ciou
