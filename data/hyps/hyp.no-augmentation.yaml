# YOLOv5's recipe with every augmentation off.
base: hyp.scratch-low.yaml
lrf: 0.1
cls: 0.3
obj: 0.7
hsv_h: 0.0
hsv_s: 0.0
hsv_v: 0.0
translate: 0.0
scale: 0.0
fliplr: 0.0
mosaic: 0.0
