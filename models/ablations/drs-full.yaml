# YOLO-DRS: the full model.
base: yolo-drs.yaml
