# YOLOv5's high augmentation.
base: hyp.scratch-med.yaml
copy_paste: 0.1
