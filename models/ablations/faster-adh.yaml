# Faster and Lightweight: the dense decoupled head alone.
base: yolov5s.yaml
layers:
  24: [[17, 20, 23], 1, ADH, [nc, anchors]]
